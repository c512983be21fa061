//! Who is at the other end of a connection, by the token that it shows, and what it may see.

use outboard_link::Fingerprint;
use outboard_pool::program_token::{Audience, GpuSet, ProgramToken};
use outboard_protocol::control::{Answer, Reason, Refusal};

use super::{Entry, LOCAL_TENANT, Scope, Snapshot, Tenant};
use crate::Shared;
use crate::door::Peer;

/// Who is at the other end of a connection.
#[derive(Clone, Debug)]
pub(crate) struct Caller {
    /// Whose token it has, with the rights that this connection has.
    pub tenant: Tenant,
    /// What narrows or widens those rights.
    pub scope: Scope,
    /// The hash of the stored token on which it depends. Absent for the server's own user.
    pub(super) sha256: Option<String>,
    /// Present if it showed a program token.
    program: Option<Program>,
}

#[derive(Clone, Copy, Debug)]
struct Program {
    parent_is_operator: bool,
}

impl Caller {
    /// The server's own user.
    pub fn local() -> Caller {
        let tenant = Tenant { name: LOCAL_TENANT.into(), memory: None, weight: 1, operator: true, expires: None };
        Caller { tenant, scope: Scope::default(), sha256: None, program: None }
    }

    /// The holder of `token`, which is a stored token or a program token.
    pub fn identify(shared: &Shared, token: &str, peer: Peer) -> Answer<Caller> {
        let tokens = shared.tokens.current();
        let Some(program_token) = ProgramToken::parse(token) else { return tokens.identify(token) };
        let audience = match peer {
            Peer::Tcp(_) => Audience::Tls(own_fingerprint(shared)?),
            _ => Audience::Socket,
        };
        for entry in &tokens.0 {
            if let Some(gpus) = program_token.verify(&entry.sha256, audience) {
                return Caller::of_entry(tokens.find(&entry.sha256)?).into_program(gpus);
            }
        }
        Err(Snapshot::refusal("is wrong or revoked"))
    }

    pub(super) fn of_entry(entry: &Entry) -> Caller {
        let Entry { tenant, scope, sha256, .. } = entry.clone();
        Caller { tenant, scope, sha256: Some(sha256), program: None }
    }

    /// The same tenant with the same limits, with no operator's rights, and with only those of its GPUs in `gpus`.
    fn into_program(mut self, gpus: GpuSet) -> Answer<Caller> {
        self.require_may_run()?;
        self.scope.gpus = Some(gpus.into_iter().filter(|&gpu| self.sees_gpu(gpu)).collect());
        self.program = Some(Program { parent_is_operator: self.tenant.operator });
        self.tenant.operator = false;
        Ok(self)
    }

    /// Whether it is an operator or an operator's program. The latter has none of an operator's rights.
    pub fn belongs_to_operator(&self) -> bool {
        self.tenant.operator || self.program.is_some_and(|program| program.parent_is_operator)
    }

    /// Whose session it is that this caller opens. A server that runs only operators' programs goes by this.
    pub fn session_owner(&self) -> Caller {
        let mut owner = self.clone();
        owner.tenant.operator = self.belongs_to_operator();
        owner
    }

    /// Refuses the tokens that run no programs.
    pub fn require_may_run(&self) -> Answer<()> {
        if self.scope.issuer || self.scope.observer {
            let message = "an issuer's or observer's token runs no programs; ask the operator for an address";
            return Err(Refusal::new(Reason::Forbidden, message));
        }
        Ok(())
    }

    /// Whether it may see the sessions and the usage of the tenant `name`.
    pub fn sees_tenant(&self, name: &str) -> bool {
        self.tenant.operator || self.scope.observer || self.tenant.name == name
    }

    /// Whether the GPU with this index is listed for it.
    pub fn sees_gpu(&self, gpu: u32) -> bool {
        self.scope.gpus.as_ref().is_none_or(|gpus| gpus.contains(&gpu))
    }

    /// Whether it may see a session of `tenant` on `gpus`. A program sees only those that use no GPU but its own.
    pub fn sees_session(&self, tenant: &str, mut gpus: impl Iterator<Item = u32>) -> bool {
        self.sees_tenant(tenant) && (self.program.is_none() || gpus.all(|gpu| self.sees_gpu(gpu)))
    }
}

/// The fingerprint in this server's addresses. It is read once, when the first program token needs it.
fn own_fingerprint(shared: &Shared) -> Answer<Fingerprint> {
    if let Some(known) = shared.tokens.fingerprint.get() {
        return Ok(*known);
    }
    let unreadable = |cause: &dyn std::fmt::Display| {
        log::error!("{cause}");
        Refusal::new(Reason::Other, "the server cannot read its certificate; see its log")
    };
    let identity = shared.state_dir.identity().map_err(|cause| unreadable(&cause))?;
    let fingerprint = identity.fingerprint().map_err(|cause| unreadable(&cause))?;
    Ok(*shared.tokens.fingerprint.get_or_init(|| fingerprint))
}
