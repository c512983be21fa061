//! A chosen GPU, and how a list of them is written in the environment.

use outboard_link::Address;

/// One GPU of one server.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    /// The server.
    pub server: Address,
    /// The GPU's index on that server.
    pub gpu: u32,
}

/// Writes GPUs as `SERVER#INDEX`, separated by commas. The text holds no token.
pub(crate) fn spell_choices(choices: &[Choice]) -> String {
    choices.iter().map(|Choice { server, gpu }| format!("{server}#{gpu}")).collect::<Vec<_>>().join(",")
}

/// Reads what [`spell_choices`] wrote. Returns `None` if it is malformed, or names a server that is not in `servers`.
pub(crate) fn parse_choices(text: &str, servers: &[Address]) -> Option<Vec<Choice>> {
    let parse = |item: &str| {
        let (name, gpu) = item.trim().rsplit_once('#')?;
        let server = servers.iter().find(|server| server.to_string() == name)?.clone();
        Some(Choice { server, gpu: gpu.parse().ok()? })
    };
    text.split(',').map(parse).collect()
}
