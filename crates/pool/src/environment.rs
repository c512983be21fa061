//! The environment variables by which a program learns of its pool and its GPUs.

/// The variable with the addresses of the pool's servers, separated by commas.
pub const SERVER_VARIABLE: &str = "OUTBOARD_SERVER";
/// The variable with the chosen GPUs, as `SERVER#INDEX` separated by commas. A server is written without its token.
pub const DEVICES_VARIABLE: &str = "OUTBOARD_DEVICES";
/// The start of the name of a variable that names one GPU. A number follows. A container gets one such variable for
/// each device that it was given.
pub const DEVICE_VARIABLE_PREFIX: &str = "OUTBOARD_DEVICE_";
/// The variable that says how many GPUs to choose where `run` has not chosen: a number, or `all`.
pub const COUNT_VARIABLE: &str = "OUTBOARD_GPUS";
/// The variable with the id of the job that a process belongs to.
pub const ID_VARIABLE: &str = "OUTBOARD_JOB";
/// The variable with the `HOST:PORT` of the servers that answered when the GPUs were chosen, separated by commas.
pub const REACHES_VARIABLE: &str = "OUTBOARD_REACHES";
/// The variable that says how long sessions should outlive a broken connection.
pub const KEEP_VARIABLE: &str = "OUTBOARD_KEEP";
/// The variable with the class that a program asks for.
pub const CLASS_VARIABLE: &str = "OUTBOARD_CLASS";

/// Returns a variable's value, unless it is unset or blank.
pub(crate) fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().into_owned();
    if value.trim().is_empty() { None } else { Some(value) }
}
