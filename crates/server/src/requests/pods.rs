//! The tokens of Kubernetes pods, which each node's device plugin keeps up to date. An issuer can make only these: they
//! are never an operator's, and their names cannot be those of other tenants.

use outboard_link::Fingerprint;
use outboard_protocol::control::pods::{PodToken, SetPodTokens, tenant_of_pod};
use outboard_protocol::control::{Answer, Done, Reason, Refusal};

use super::context::Context;
use crate::tokens::{self, Entry, MAX_WEIGHT, Scope, Tenant, now_seconds};

/// How long a pod's token lasts unless it is renewed. The time outlasts any outage of a plugin, and makes the tokens of
/// a vanished node go too.
const LEASE_SECONDS: u64 = 7 * 86_400;
/// The longest name of a Kubernetes object.
const MAX_NAME_BYTES: usize = 253;

/// Replaces all tokens that the caller has issued for one node.
pub fn set_tokens(context: &mut Context, SetPodTokens { node, pods }: SetPodTokens) -> Answer<Done> {
    let caller = context.caller;
    if !caller.tenant.operator && !caller.scope.issuer {
        return Err(Refusal::new(Reason::Forbidden, "this token may not make pods' tokens; make one with --issuer"));
    }
    check_name(&node)?;
    let scope = Scope { issued_by: Some(caller.tenant.name.clone()), node: Some(node), ..Scope::default() };
    let entries = pods.into_iter().map(|pod| entry(pod, &scope)).collect::<Answer<_>>()?;
    let state_dir = &context.shared.state_dir;
    // A pod that has ended must lose its token on a full disk too.
    let stored = state_dir.reserve().lend(|| tokens::replace_issued(&state_dir.tokens(), &scope, entries));
    if let Err(error) = stored {
        log::error!("{error}");
        return Err(Refusal::new(Reason::Other, "the server cannot store tokens; see its log"));
    }
    Ok(Done {})
}

fn malformed(what: &str) -> Refusal {
    Refusal::new(Reason::Malformed, format!("a pod's token has a bad {what}"))
}

fn check_name(name: &str) -> Answer<()> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte));
    if is_plain && (1..=MAX_NAME_BYTES).contains(&name.len()) { Ok(()) } else { Err(malformed("name")) }
}

/// Checks a pod's token, and returns it as it is stored.
fn entry(PodToken { namespace, name, sha256, gpus, memory, weight, class }: PodToken, scope: &Scope) -> Answer<Entry> {
    check_name(&namespace)?;
    check_name(&name)?;
    let tenant = Tenant {
        name: tenant_of_pod(&namespace, &name),
        memory: memory.map(|size| size.parse()).transpose().map_err(|_| malformed("memory limit"))?,
        weight: Some(weight).filter(|weight| (1..=MAX_WEIGHT).contains(weight)).ok_or_else(|| malformed("weight"))?,
        class: Some(class),
        max_gpus: None,
        reserve: None,
        mps: false,
        operator: false,
        expires: Some(now_seconds() + LEASE_SECONDS),
    };
    let sha256: Fingerprint = sha256.parse().map_err(|_| malformed("hash"))?;
    Ok(Entry::new(tenant, Scope { gpus: Some(gpus), ..scope.clone() }, sha256.to_string()))
}
