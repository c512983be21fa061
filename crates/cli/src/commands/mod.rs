//! The commands. Each is a module with `Args` and `run`, and has one line here, which is also its line in `--help`.

pub mod arch;
pub mod bench;
pub mod bench_program;
pub mod build;
pub mod cdi;
pub mod completions;
pub mod dashboard;
pub mod demo;
pub mod demo_program;
pub mod device_plugin;
pub mod doctor;
pub mod drain;
pub mod each;
pub mod enrol;
pub mod env;
pub mod gpus;
pub mod hostfile;
pub mod install;
pub mod jobs;
pub mod join;
pub mod keep_tasks;
pub mod kill;
pub mod kubernetes;
pub mod leave;
pub mod man;
pub mod map;
pub mod move_session;
pub mod mps_helper;
pub mod nvml_helper;
pub mod park;
pub mod pool;
pub mod ps;
pub mod queue;
pub mod restart;
pub mod run;
pub mod serve;
pub mod servers;
pub mod smi;
pub mod stop;
pub mod token;
pub mod top;
pub mod usage;
pub mod worker;
pub mod write_lib;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches};

use crate::help;

#[derive(clap::Parser)]
#[command(name = "outboard", version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

/// Returns the definition of the whole command line, with its examples and exit statuses.
pub fn command_line() -> clap::Command {
    help::complete(Cli::command())
}

/// Declares [`Command`] and its `run`. An expression in brackets is a further argument of a command's own `run`.
macro_rules! commands {
    ($($(#[$about:meta])* $variant:ident = $module:ident $(($extra:expr))?;)*) => {
        /// One of the program's commands, with its arguments.
        #[derive(clap::Subcommand)]
        pub enum Command {
            $($(#[$about])* $variant($module::Args),)*
        }

        impl Command {
            /// Runs the command, and returns the program's exit status.
            pub fn run(self) -> anyhow::Result<ExitCode> {
                match self {
                    $(Command::$variant(args) => $module::run(args $(, $extra)?),)*
                }
            }
        }
    };
}

commands! {
    /// Run a program on the pool's GPUs
    Run = run;
    /// Run a program once on every GPU, each with its rank
    Each = each;
    /// Run a program once for each input, on all GPUs
    Map = map;
    /// List the jobs of `each` and `map`, show their tasks and logs, and wait for or cancel them
    Jobs = jobs;
    /// Compile CUDA sources for the pool's GPUs
    Build = build;
    /// Print the pool's GPU architectures, for nvcc, CMake, PyTorch and Kokkos
    Arch = arch;
    /// Start a server, run a checked computation through it, and show what happened
    Demo = demo;
    /// Measure your link to a GPU of the pool, and say what it means for training and generation
    Bench = bench;
    /// Add a server to your pool
    Join = join;
    /// Take a server out of your pool
    Leave = leave;
    /// List the servers of your pool
    Servers = servers;
    /// List the pool's GPUs
    Gpus = gpus;
    /// List the programs that use the pool
    Ps = ps;
    /// List the jobs that wait for GPUs, and why each waits
    Queue = queue;
    /// Watch the pool's GPUs, programs and turns
    Top = top;
    /// Show GPU time and memory by tenant and day
    Usage = usage;
    /// Show where each server's web dashboard is
    Dashboard = dashboard;
    /// End a program's session, and free its GPU memory
    Kill = kill;
    /// Take a session off its GPU until its program's next call
    Park = park;
    /// Move a running session to another GPU or server
    Move = move_session;
    /// Check the way from this machine to each server, and say how to mend it
    Doctor = doctor;
    /// Write the drop-in libraries to a folder, for use without `run`
    Lib = write_lib;
    /// Print the settings with which a shell's programs use the pool
    Env = env;
    /// Set up this machine, an image or a Python environment, for use without `run`
    Install = install;
    /// Write a CDI file, with which Docker and Podman give containers the pool's GPUs
    Cdi = cdi;
    /// Offer shares of the pool's GPUs to a Kubernetes node's pods
    DevicePlugin = device_plugin;
    /// Write an MPI hostfile from the running containers of a Swarm service, a Compose project or a selector
    Hostfile = hostfile;
    /// Offer this machine's GPUs
    Serve = serve;
    /// Make, list, change and revoke a server's tokens
    Token = token;
    /// Make several servers one pool, and back its head up
    Pool = pool;
    /// Let a server's programs finish, and take no new ones
    Drain = drain;
    /// Replace a server with the installed release, while its programs go on
    Restart = restart;
    /// End a server and all its sessions
    Stop = stop;
    /// Print the script with which a shell completes commands and options
    Completions = completions(command_line());
    /// Print the man page
    Man = man(Cli::command());
    #[command(hide = true)]
    Worker = worker;
    #[command(hide = true, name = "meter")]
    NvmlHelper = nvml_helper;
    #[command(hide = true, name = "mps")]
    MpsHelper = mps_helper;
    #[command(hide = true)]
    Smi = smi;
    #[command(hide = true)]
    DemoProgram = demo_program;
    #[command(hide = true)]
    BenchProgram = bench_program;
    #[command(hide = true)]
    Enrol = enrol;
    #[command(hide = true)]
    KeepTasks = keep_tasks;
    #[command(hide = true)]
    Kubernetes = kubernetes;
}

impl Command {
    /// Parses this process's arguments.
    pub fn parse() -> Result<Command, clap::Error> {
        let mut matches = command_line().try_get_matches()?;
        Ok(Cli::from_arg_matches_mut(&mut matches)?.command)
    }

    /// Returns whether the command sets up logging by itself.
    pub fn starts_its_own_log(&self) -> bool {
        matches!(self, Command::Serve(_) | Command::Worker(_) | Command::DevicePlugin(_))
    }

    /// Returns the exit status for a failure of Outboard itself. Commands that run programs leave the low statuses to
    /// those programs, as `env` and `timeout` do.
    pub fn failure_status(&self) -> u8 {
        match self {
            Command::Run(_) | Command::Each(_) | Command::Map(_) => 125,
            Command::Jobs(args) if args.reports_on_tasks() => 125,
            _ => 1,
        }
    }
}
