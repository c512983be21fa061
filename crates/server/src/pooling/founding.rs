//! Putting the records and tokens of a head into etcd, when it is first started with `--store`.

use std::collections::BTreeMap;

use anyhow::Result;
use outboard_base::stored::Unknown;
use outboard_link::Address;
use outboard_protocol::control::pool::{MEMBER_PREFIX, Peer};

use crate::etcd::{EtcdNodes, Revision};
use crate::head::Head;
use crate::membership::{Membership, PoolKey, Records, Roster, Store};
use crate::state_dir::StateDir;
use crate::tokens::{self, Entry, now_seconds};

/// Makes a pool in etcd of `head`'s members and of the server's tokens, with the server itself as one more member.
///
/// Saving the membership is the step that counts. If anything fails before it, the state folder is as it was.
pub fn found(state_dir: &StateDir, nodes: &EtcdNodes, own: Peer, head: &Head) -> Result<Membership> {
    let store = Store::new(nodes.clone(), tokens::generate()?.reveal().into());
    let secret = format!("{MEMBER_PREFIX}{}", tokens::generate()?.reveal());
    let rows = head.members.records().map(Records::rows).transpose()?.unwrap_or_default();
    let records = Records::in_memory(&rows)?;
    records.add_member("", &tokens::hash(&secret), &own)?;
    let mut entries = tokens::list(&state_dir.tokens())?;
    entries.retain(Entry::is_for_whole_pool);
    store.put_records(&records, Revision::default())?;
    store.put_tokens(&entries, Revision::default())?;

    let key = PoolKey::from_server_key(&state_dir.identity()?.key_pem);
    let address =
        Address::Tls { token: secret.parse()?, endpoint: own.endpoint.parse()?, fingerprint: own.fingerprint.parse()? };
    let servers = [own].into_iter().chain(head.members.iter().map(|member| member.record.peer.clone())).collect();
    let roster = Roster { servers, tokens: entries.clone(), store_key: Some(store.secret) };
    let membership = Membership {
        head: address,
        invitation_sha256: String::new(),
        public_key: key.public_key(),
        head_token_sha256: tokens::hash(key.token_for("").reveal()),
        signed: key.sign(&roster),
        roster,
        heard: now_seconds(),
        store: Some(nodes.clone()),
        former_heads: BTreeMap::new(),
        unknown: Unknown::new(),
    };
    membership.save(state_dir)?;

    // What is left in the folder would come back if the server were removed from the pool.
    tokens::edit(&state_dir.tokens(), |own| own.retain(|it| !entries.iter().any(|moved| moved.hash() == it.hash())))?;
    if head.members.records().is_some() {
        std::fs::remove_file(Records::path(state_dir))?;
    }
    log::info!("the pool's records and tokens are now in {nodes}");
    Ok(membership)
}
