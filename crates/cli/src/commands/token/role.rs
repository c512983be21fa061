//! What kind of token an entry is, as listings name it.

use outboard_server::tokens::{Scope, Tenant};

/// Returns the name of a token's role.
pub fn role(tenant: &Tenant, scope: &Scope) -> &'static str {
    if tenant.operator {
        "operator"
    } else if scope.issuer {
        "issuer"
    } else if scope.observer {
        "observer"
    } else if scope.node.is_some() {
        "pod"
    } else {
        "tenant"
    }
}
