//! What the handler of a request knows beside the request, and the checks of the caller's rights.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use outboard_protocol::control::{Answer, Reason, Refusal, Version};

use crate::connections::Registration;
use crate::shared::Shared;
use crate::tokens::Caller;

/// The circumstances of one request.
pub struct Context<'a> {
    /// The server's parts.
    pub shared: &'a Arc<Shared>,
    /// The connection on which the request came.
    pub connection: &'a Registration,
    /// Who makes the request.
    pub caller: &'a Caller,
    /// The caller's release and protocol.
    pub client_version: &'a Version,
    /// A descriptor that the handler wants sent along with the reply.
    pub descriptor: Option<OwnedFd>,
    /// Whether the handler wants the server stopped once the reply is sent.
    pub stops_server: bool,
}

impl<'a> Context<'a> {
    /// Returns the context of a request that has not been handled yet.
    pub fn new(
        shared: &'a Arc<Shared>,
        connection: &'a Registration,
        caller: &'a Caller,
        client_version: &'a Version,
    ) -> Context<'a> {
        Context { shared, connection, caller, client_version, descriptor: None, stops_server: false }
    }

    /// Refuses unless the caller may run programs on all of `gpus`.
    pub(super) fn require_may_run_on(&self, gpus: &[u32]) -> Answer<()> {
        self.caller.require_may_run()?;
        gpus.iter().try_for_each(|&gpu| self.require_sees_gpu(gpu))
    }

    /// Refuses unless the caller's token is good for `gpu`.
    pub(super) fn require_sees_gpu(&self, gpu: u32) -> Answer<()> {
        if self.caller.sees_gpu(gpu) {
            return Ok(());
        }
        let message = format!("this token is not for GPU {gpu}; `outboard gpus` lists the ones that it is for");
        Err(Refusal::new(Reason::Forbidden, message))
    }

    /// Refuses unless the caller is an operator.
    pub(super) fn require_operator(&self) -> Answer<()> {
        if self.caller.tenant.operator {
            return Ok(());
        }
        let remedy = if self.caller.belongs_to_operator() {
            "this is a program token, as `run` and `env` hand down, so give --server your own address"
        } else {
            "use the server's own socket, or a token made with --operator"
        };
        Err(Refusal::new(Reason::Forbidden, format!("only an operator may do this; {remedy}")))
    }
}
