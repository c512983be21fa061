//! Who is at the other end of a connection, by the token that it shows, and what it may see.

use outboard_program_token::GpuSet;
use outboard_protocol::control::{Answer, Class, Reason, Refusal};
use serde::{Deserialize, Serialize};

use super::entry::{Entry, LOCAL_TENANT, Scope, Tenant};

/// Who is at the other end of a connection. A session's record stores this.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Caller {
    /// The token's tenant, with the rights that this connection has.
    pub tenant: Tenant,
    /// What narrows or widens those rights.
    pub scope: Scope,
    /// The hash of the stored token on which the caller depends. The server's own user has none.
    pub(super) sha256: Option<String>,
    /// What is known of the parent, if the caller showed a program token.
    program: Option<Program>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Program {
    parent_is_operator: bool,
}

impl Caller {
    /// Returns the server's own user.
    pub fn local() -> Caller {
        let tenant = Tenant { operator: true, ..Tenant::named(LOCAL_TENANT) };
        Caller { tenant, scope: Scope::default(), sha256: None, program: None }
    }

    /// Returns the holder of a stored token.
    pub(super) fn of_entry(entry: &Entry) -> Caller {
        let Entry { tenant, scope, sha256, .. } = entry.clone();
        Caller { tenant, scope, sha256: Some(sha256), program: None }
    }

    /// Returns the holder of a program token for `gpus` that was derived from this caller's token. It has the same
    /// tenant and limits, and no operator's rights.
    pub(super) fn into_program(mut self, gpus: GpuSet) -> Answer<Caller> {
        self.require_may_run()?;
        self.scope.gpus = Some(gpus.into_iter().filter(|&gpu| self.sees_gpu(gpu)).collect());
        self.program = Some(Program { parent_is_operator: self.tenant.operator });
        self.tenant.operator = false;
        Ok(self)
    }

    /// Returns the hash of the stored token on which the caller depends, if there is one.
    pub fn stored_hash(&self) -> Option<&str> {
        self.sha256.as_deref()
    }

    /// Returns whether the caller has shown the kind of token that a head shares with its members.
    pub fn is_for_whole_pool(&self) -> bool {
        self.tenant.name != LOCAL_TENANT && !self.scope.is_for_one_server()
    }

    /// Returns whether the caller is an operator or an operator's program. Such a program has none of an operator's
    /// rights, but may run on a server that runs only operators' programs.
    pub fn belongs_to_operator(&self) -> bool {
        self.tenant.operator || self.program.is_some_and(|program| program.parent_is_operator)
    }

    /// Refuses the tokens that run no programs.
    pub fn require_may_run(&self) -> Answer<()> {
        if self.scope.issuer || self.scope.observer {
            let message = "an issuer's or observer's token runs no programs; ask the operator for an address";
            return Err(Refusal::new(Reason::Forbidden, message));
        }
        Ok(())
    }

    /// Returns the highest class that the caller's programs may ask for.
    pub fn highest_class(&self) -> Class {
        self.tenant.class.unwrap_or(if self.belongs_to_operator() { Class::Interactive } else { Class::Normal })
    }

    /// Returns the class of a program that has asked for `asked`. A pod's programs have the pod's class unless they ask.
    pub fn class_for(&self, asked: Option<Class>) -> Class {
        let pods_class = self.tenant.class.filter(|_| self.scope.node.is_some());
        asked.or(pods_class).unwrap_or_default().min(self.highest_class())
    }

    /// Returns whether the caller may see the sessions and the usage of the tenant `name`.
    pub fn sees_tenant(&self, name: &str) -> bool {
        self.tenant.operator || self.scope.observer || self.tenant.name == name
    }

    /// Returns whether the GPU with this index is listed for the caller.
    pub fn sees_gpu(&self, gpu: u32) -> bool {
        self.scope.gpus.as_ref().is_none_or(|gpus| gpus.contains(&gpu))
    }

    /// Returns whether the caller may see a session of `tenant` on `gpus`. A program sees only the sessions that use no
    /// GPU but its own.
    pub fn sees_session(&self, tenant: &str, mut gpus: impl Iterator<Item = u32>) -> bool {
        self.sees_tenant(tenant) && (self.program.is_none() || gpus.all(|gpu| self.sees_gpu(gpu)))
    }
}
