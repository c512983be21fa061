//! Program tokens: what a program is given in place of its user's token, the *parent*. A program token is good for some
//! GPUs of one server, and for as long as its parent is. The client derives it with no round trip, and the server
//! stores nothing.
//!
//! The token is a macaroon: a chain of keyed hashes that starts from the parent and takes in each caveat, which is a
//! set of GPUs. The holder can add a caveat, and cannot take one away.
//!
//! The server needs the parent to check the chain, and keeps only the parent's hash. So, as in SCRAM (RFC 5802), the
//! token carries the parent masked by a key that comes from that hash. Neither a program token nor the server's file of
//! hashes reveals the parent, or lets its holder make another token. Both together do.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

use std::collections::BTreeSet;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use blake3::Hash;
use outboard_link::{Address, Fingerprint, Token};

/// The first field of a token. Another layout or another hash needs another word here, as containers keep their tokens.
const FORMAT: &str = "program1";
const MASK_CONTEXT: &str = "Outboard program token 1: mask of the parent";
const SERVER_CONTEXT: &str = "Outboard program token 1: secret of a server";
const ROOT_CONTEXT: &str = "Outboard program token 1: root of the chain";
/// The length of a parent's id: enough to find one token among a server's, and far too little to work out the mask.
const ID_DIGITS: usize = 12;

/// GPUs, by their indices on one server.
pub type GpuSet = BTreeSet<u32>;

/// Where a token is shown. A program token is refused elsewhere, even by a server that knows its parent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Audience {
    /// The TCP port of the server that has this certificate.
    Tls(Fingerprint),
    /// A server's Unix socket.
    Socket,
}

/// A parsed program token, which reads `program1~PARENT_ID~MASKED_PARENT~GRANT[~GRANT...]`. It is a secret.
pub struct ProgramToken {
    parent_id: String,
    masked_parent: Vec<u8>,
    /// The token is good for the GPUs of all these grants. There are several only after [`ProgramToken::merge`].
    grants: Vec<Grant>,
}

/// One chain of caveats, which reads `CAVEAT[.CAVEAT...].TAG`. A caveat reads `0-2-3`.
struct Grant {
    caveats: Vec<GpuSet>,
    tag: Hash,
}

/// Returns a name for a token that is no secret: the start of its hash as servers store it.
pub fn id_of(token: &Token) -> String {
    stored_hash(token.reveal().as_bytes())[..ID_DIGITS].into()
}

/// Returns whether `id`, from [`id_of`], names the token whose hash a server has stored as `sha256`.
pub fn id_matches(id: &str, sha256: &str) -> bool {
    sha256.get(..ID_DIGITS) == Some(id)
}

/// Returns a token that is good only for those of `gpus` that `token` is good for. `token` may be a program token
/// itself.
pub fn narrow(token: &Token, audience: Audience, gpus: &GpuSet) -> Token {
    let Some(mut narrowed) = ProgramToken::parse(token.reveal()) else {
        let parent = token.reveal().as_bytes();
        let root = Grant { caveats: Vec::new(), tag: root_tag(parent, audience) };
        let masked_parent = mask(parent, &stored_hash(parent));
        let grants = vec![root.with_caveat(gpus.clone())];
        return ProgramToken { parent_id: id_of(token), masked_parent, grants }.to_token();
    };
    for grant in std::mem::take(&mut narrowed.grants) {
        let allowed = grant.gpus();
        if allowed.is_subset(gpus) {
            narrowed.grants.push(grant);
        } else if !allowed.is_disjoint(gpus) {
            narrowed.grants.push(grant.with_caveat(gpus.clone()));
        }
    }
    narrowed.to_token()
}

/// Returns `address` with a token that is good only for `gpus`. The address of a Unix socket holds no token, and stays
/// as it is.
pub fn narrow_address(address: &Address, gpus: &GpuSet) -> Address {
    let mut narrowed = address.clone();
    if let Address::Tls { token, fingerprint, .. } = &mut narrowed {
        *token = narrow(token, Audience::Tls(*fingerprint), gpus);
    }
    narrowed
}

/// Returns whether `address` holds a program token.
pub fn is_in(address: &Address) -> bool {
    address.token().is_some_and(|token| ProgramToken::parse(token.reveal()).is_some())
}

/// A secret of one server, with which it makes program tokens although it has only the hashes of stored tokens.
pub struct ServerSecret([u8; 32]);

impl ServerSecret {
    /// Derives the secret from the server's private key.
    pub fn from_key(key: &str) -> ServerSecret {
        ServerSecret(blake3::derive_key(SERVER_CONTEXT, key.as_bytes()))
    }

    /// Returns what takes the place of the stored token with the hash `sha256`, as the parent of program tokens.
    fn parent_for(&self, sha256: &str) -> Token {
        blake3::keyed_hash(&self.0, sha256.as_bytes()).to_hex().parse().expect("a token may be hexadecimal digits")
    }

    /// Makes a program token for `gpus` that depends on the stored token with the hash `sha256`.
    pub fn issue(&self, sha256: &str, audience: Audience, gpus: &GpuSet) -> Token {
        narrow(&self.parent_for(sha256), audience, gpus)
    }

    /// As [`ProgramToken::verify`], for a token that [`ServerSecret::issue`] has made.
    pub fn verify(&self, token: &ProgramToken, sha256: &str, audience: Audience) -> Option<GpuSet> {
        token.verify(&stored_hash(self.parent_for(sha256).reveal().as_bytes()), audience)
    }
}

impl ProgramToken {
    /// Parses `text`, if it is laid out as a program token. Nothing is verified.
    pub fn parse(text: &str) -> Option<ProgramToken> {
        let mut fields = text.strip_prefix(FORMAT)?.strip_prefix('~')?.split('~');
        let parent_id = fields.next()?;
        if parent_id.len() != ID_DIGITS || !parent_id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return None;
        }
        let masked_parent = BASE64.decode(fields.next()?).ok()?;
        let grants = fields.map(Grant::parse).collect::<Option<_>>()?;
        Some(ProgramToken { parent_id: parent_id.into(), masked_parent, grants })
    }

    /// Returns one token for the GPUs of both, if both are program tokens of one parent.
    pub fn merge(one: &Token, other: &Token) -> Option<Token> {
        let mut merged = ProgramToken::parse(one.reveal())?;
        let other = ProgramToken::parse(other.reveal())?;
        if merged.masked_parent != other.masked_parent {
            return None;
        }
        merged.grants.extend(other.grants);
        Some(merged.to_token())
    }

    /// Returns the GPUs that the token is good for, if it was derived for `audience` from the token whose hash is
    /// `sha256`.
    pub fn verify(&self, sha256: &str, audience: Audience) -> Option<GpuSet> {
        if !id_matches(&self.parent_id, sha256) || self.grants.is_empty() {
            return None;
        }
        let parent = mask(&self.masked_parent, sha256);
        if stored_hash(&parent) != sha256 {
            return None;
        }
        let root = root_tag(&parent, audience);
        // Comparing two values of `Hash` takes constant time.
        let is_genuine = |grant: &Grant| grant.caveats.iter().fold(root, next_tag) == grant.tag;
        if !self.grants.iter().all(is_genuine) {
            return None;
        }
        Some(self.grants.iter().flat_map(Grant::gpus).collect())
    }

    fn to_token(&self) -> Token {
        let mut fields = vec![FORMAT.into(), self.parent_id.clone(), BASE64.encode(&self.masked_parent)];
        fields.extend(self.grants.iter().map(Grant::spell));
        fields.join("~").parse().expect("digits, URL-safe Base64 and the separators are all allowed in a token")
    }
}

impl Grant {
    fn parse(text: &str) -> Option<Grant> {
        let (caveats, tag) = text.rsplit_once('.')?;
        let caveat = |text: &str| text.split_terminator('-').map(|gpu| gpu.parse().ok()).collect::<Option<GpuSet>>();
        let caveats = caveats.split('.').map(caveat).collect::<Option<_>>()?;
        let tag = Hash::from_slice(&BASE64.decode(tag).ok()?).ok()?;
        Some(Grant { caveats, tag })
    }

    fn spell(&self) -> String {
        let mut parts: Vec<String> = self.caveats.iter().map(spell_caveat).collect();
        parts.push(BASE64.encode(self.tag.as_bytes()));
        parts.join(".")
    }

    fn with_caveat(mut self, caveat: GpuSet) -> Grant {
        self.tag = next_tag(self.tag, &caveat);
        self.caveats.push(caveat);
        self
    }

    /// Returns the GPUs that every caveat allows.
    fn gpus(&self) -> GpuSet {
        self.caveats.iter().cloned().reduce(|allowed, caveat| &allowed & &caveat).unwrap_or_default()
    }
}

fn spell_caveat(caveat: &GpuSet) -> String {
    caveat.iter().map(u32::to_string).collect::<Vec<_>>().join("-")
}

fn stored_hash(token: &[u8]) -> String {
    Fingerprint::of(token).to_string()
}

/// Masks a parent, or unmasks it. A key masks only the one token whose hash it comes from, so it needs no nonce.
fn mask(bytes: &[u8], sha256: &str) -> Vec<u8> {
    let mut key_stream = vec![0; bytes.len()];
    blake3::Hasher::new_derive_key(MASK_CONTEXT).update(sha256.as_bytes()).finalize_xof().fill(&mut key_stream);
    bytes.iter().zip(key_stream).map(|(byte, key)| byte ^ key).collect()
}

fn root_tag(parent: &[u8], audience: Audience) -> Hash {
    let key = blake3::derive_key(ROOT_CONTEXT, parent);
    match audience {
        Audience::Tls(fingerprint) => blake3::keyed_hash(&key, &fingerprint.0),
        Audience::Socket => blake3::keyed_hash(&key, b"socket"),
    }
}

fn next_tag(tag: Hash, caveat: &GpuSet) -> Hash {
    blake3::keyed_hash(tag.as_bytes(), spell_caveat(caveat).as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    const PARENT: &str = "0123456789abcdef0123456789abcdef0123456789abcdef";
    const SERVER: Audience = Audience::Tls(Fingerprint([7; 32]));

    fn narrowed(token: &str, gpus: &[u32]) -> String {
        narrow(&token.parse().unwrap(), SERVER, &gpus.iter().copied().collect()).reveal().into()
    }

    fn verified(token: &str) -> Option<Vec<u32>> {
        let gpus = ProgramToken::parse(token)?.verify(&stored_hash(PARENT.as_bytes()), SERVER)?;
        Some(gpus.into_iter().collect())
    }

    #[test]
    fn narrowing_again_never_adds_a_gpu() {
        let token = narrowed(PARENT, &[3, 1, 10]);
        assert_eq!(verified(&token), Some(vec![1, 3, 10]));
        assert_eq!(verified(&narrowed(&token, &[0, 3])), Some(vec![3]));
        assert_eq!(verified(&narrowed(&token, &[0])), None);
        assert_eq!(narrowed(&token, &[0, 1, 3, 10]), token, "nested commands do not make a token grow");
    }

    #[test]
    fn merged_tokens_have_the_gpus_of_each() {
        let [one, two, stranger] = [(PARENT, 1), (PARENT, 2), ("another", 2)]
            .map(|(parent, gpu)| narrowed(parent, &[gpu]).parse::<Token>().unwrap());
        let both = ProgramToken::merge(&one, &two).unwrap();
        assert_eq!(verified(both.reveal()), Some(vec![1, 2]));
        assert_eq!(narrowed(both.reveal(), &[2]), two.reveal());
        assert_eq!(ProgramToken::merge(&one, &stranger), None);
    }

    #[test]
    fn a_token_that_is_changed_or_cut_anywhere_is_refused() {
        let token = narrowed(&narrowed(PARENT, &[1, 2]), &[2]);
        assert_eq!(verified(&token), Some(vec![2]));
        assert_eq!(verified(&token.replace("~1-2.2.", "~1-2.")), None);
        for at in 0..token.len() {
            let other = if &token[at..=at] == "3" { "4" } else { "3" };
            assert_eq!(verified(&[&token[..at], other, &token[at + 1..]].concat()), None, "changed at {at}");
            assert_eq!(verified(&token[..at]), None, "cut at {at}");
        }
    }

    #[test]
    fn a_token_holds_for_its_own_audience_only() {
        let token = ProgramToken::parse(&narrowed(PARENT, &[0])).unwrap();
        for audience in [Audience::Socket, Audience::Tls(Fingerprint([8; 32]))] {
            assert_eq!(token.verify(&stored_hash(PARENT.as_bytes()), audience), None);
        }
    }

    #[test]
    fn the_stored_hash_makes_no_token() {
        let sha256 = stored_hash(PARENT.as_bytes());
        let guess = sha256.as_bytes();
        let grant = Grant { caveats: Vec::new(), tag: root_tag(guess, SERVER) }.with_caveat([0].into());
        let parent_id = sha256[..ID_DIGITS].into();
        let made = ProgramToken { parent_id, masked_parent: mask(guess, &sha256), grants: vec![grant] };
        assert_eq!(made.verify(&sha256, SERVER), None);
    }
}
