//! The names of caches.

use std::io;

use outboard_base::units::hex;
use outboard_link::Fingerprint;
use outboard_protocol::control::pods::{pod_of_tenant, tenant_of_pod};

use crate::tokens::{Entry, LOCAL_TENANT};

/// So much of a tenant's name starts its caches' names, for an operator to tell whose they are.
const SHOWN_NAME_BYTES: usize = 48;
const SPARE_PREFIX: &str = "-spare";

/// Whose a cache is. The text is the name of the file of pieces, and the start of the name of the folder of compiled
/// code.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner(pub String);

impl Owner {
    fn new(name: &str, token_created: u64) -> Owner {
        let shown = hex(&name.as_bytes()[..name.len().min(SHOWN_NAME_BYTES)]);
        let digest = Fingerprint::of(format!("{token_created} {name}").as_bytes());
        Owner(format!("{shown}-{}", hex(&digest.0[..16])))
    }

    /// Returns the server's own user, who has no token.
    pub fn local() -> Owner {
        Owner::new(LOCAL_TENANT, 0)
    }

    /// Returns the owner of a token's caches. The pods of one namespace share their caches, which last while any of
    /// the pods has a token.
    pub fn of_token(entry: &Entry) -> Owner {
        match pod_of_tenant(&entry.tenant.name) {
            Some((namespace, _)) if entry.scope.issued_by.is_some() => Owner::new(&tenant_of_pod(namespace, ""), 0),
            _ => Owner::new(&entry.tenant.name, entry.created),
        }
    }

    /// Returns a new owner for a worker that has no tenant yet.
    pub fn new_spare() -> io::Result<Owner> {
        Ok(Owner(format!("{SPARE_PREFIX}{}", hex(&outboard_base::random::<8>()?))))
    }

    /// Returns whether this stands for a worker that has no tenant yet.
    pub fn is_spare(&self) -> bool {
        self.0.starts_with(SPARE_PREFIX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tokens::{self, Tenant};

    #[test]
    fn a_token_that_is_replaced_within_a_second_does_not_pass_its_caches_on() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("tokens.json");
        let tenant = Tenant::named("ada");
        let mut owners = Vec::new();
        for _ in 0..3 {
            tokens::create(&path, tenant.clone(), true).unwrap();
            let owner = Owner::of_token(&tokens::list(&path).unwrap()[0]);
            assert!(!owners.contains(&owner));
            owners.push(owner);
        }
    }
}
