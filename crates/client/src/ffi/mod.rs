//! The exports, and turning the program's raw arguments into values.
//!
//! An export converts each argument by [`arguments::FromRaw`], and calls the handler that the table of calls names.
//! Most handlers are safe functions in `api`. Some calls have arguments that cannot be converted one by one: a list and
//! its length, an untyped pointer, a union. Such a call's handler is an `unsafe` function here, which reads those
//! arguments and then calls `api`.
//!
//! # Safety
//!
//! Every `unsafe` handler here has the same contract: its arguments must be as CUDA's documentation requires for its
//! call. The program owes that to us as it does to NVIDIA's driver.

mod arguments;
mod attributes;
mod code;
mod copies;
mod cupti;
mod devices;
mod entry;
mod exports;
mod flatten;
mod graphs;
mod host_functions;
mod images;
mod launches;
mod memory;
mod nccl_plugin;
mod node_specs;
mod private_tables;
mod tensor_maps;
