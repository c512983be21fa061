//! Running a job's tasks on all the GPUs of a pool, as `outboard map` and `outboard each` do.
//!
//! A *job* is a command [`template`] and one *task* for each of its [`inputs`]. A task may take several *attempts*.
//! A task gets one of the job's [`groups`] of GPUs, which by default have one GPU each. Each group has one or more
//! *slots*, and a slot runs one attempt at a time.
//!
//! | Step | Modules |
//! |---|---|
//! | describe the job | [`inputs`], [`columns`], [`template`], [`gpus`], [`groups`], [`plan`] |
//! | decide which task runs where | [`runner`], with `queue` for the decisions and `watch`, `admission` and `servers` for health |
//! | run an attempt | [`executor`], a process for each slot |
//! | keep the results | [`store`], [`records`], [`logs`] |
//! | claim, cancel or wait for a job | [`folder`], [`interrupt`] |
//! | print them | [`report`], [`show`] |
//! | go on with an earlier job | [`resume`], [`fingerprint`], [`stamp`] |

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod admission;
pub mod columns;
mod database;
pub mod executor;
pub mod fingerprint;
pub mod folder;
pub mod gpus;
pub mod groups;
pub mod ids;
pub mod inputs;
mod interpreters;
pub mod interrupt;
pub mod logs;
pub mod plan;
mod printer;
mod queue;
pub mod records;
pub mod report;
pub mod resume;
pub mod runner;
mod servers;
pub mod show;
pub mod stamp;
pub mod store;
pub mod template;
mod watch;
pub mod words;
