//! Where an operator's requests about tokens go: to the server's own file, or to its pool's tokens in etcd.

use std::path::Path;

use outboard_base::stored::StoreError;
use outboard_protocol::control::Done;
use outboard_protocol::control::tokens::{
    CreateTokens, ListTokens, RevokeToken, Role, TokenInfo, TokenList, TokensCreated, UpdateToken,
};

use super::member_file::Membership;
use super::records::RecordsError;
use super::store::Store;
use crate::state_dir::StateDir;
use crate::tokens::{self, TokenError, admin};

/// How often a change is made again, when others have changed the tokens in etcd meanwhile.
const MAX_ATTEMPTS: usize = 20;

/// The tokens that can be managed on one server.
pub struct TokenPlace {
    state_dir: StateDir,
    /// With a store, only the tokens for Kubernetes and those from before the server joined are in its own file.
    store: Option<Store>,
}

fn failed(error: RecordsError) -> TokenError {
    TokenError::Pool(error.to_string())
}

impl TokenPlace {
    /// Returns the tokens of the server of `state_dir`, with those of its pool if it has them in etcd.
    pub fn of(state_dir: &StateDir) -> Result<TokenPlace, TokenError> {
        let store = Membership::load(state_dir).map_err(failed)?.as_ref().and_then(Store::of);
        Ok(TokenPlace { state_dir: state_dir.clone(), store })
    }

    /// Returns only the server's own tokens.
    pub(crate) fn own(state_dir: &StateDir) -> TokenPlace {
        TokenPlace { state_dir: state_dir.clone(), store: None }
    }

    /// Returns whether the pool's tokens are among these, as they are in etcd.
    pub fn is_in_etcd(&self) -> bool {
        self.store.is_some()
    }

    /// Describes the tokens.
    pub fn list(&self, _: ListTokens) -> Result<TokenList, TokenError> {
        let mut entries = self.store.as_ref().map(Store::tokens).transpose().map_err(failed)?.unwrap_or_default().0;
        entries.extend(tokens::list(&self.state_dir.tokens())?);
        Ok(admin::list(&entries))
    }

    /// Stores new tokens.
    pub fn create(&self, request: CreateTokens) -> Result<TokensCreated, TokenError> {
        let write = |path: &Path| admin::create(path, request.clone());
        match &self.store {
            Some(store) if request.role != Some(Role::Issuer) => self.change_in_etcd(store, write),
            _ => self.change_own(write),
        }
    }

    /// Changes a token's limits.
    pub fn update(&self, request: UpdateToken) -> Result<TokenInfo, TokenError> {
        self.change_existing(|path| admin::update(path, request.clone()))
    }

    /// Revokes a token.
    pub fn revoke(&self, request: RevokeToken) -> Result<Done, TokenError> {
        self.change_existing(|path| admin::revoke(path, request.clone()))
    }

    fn change_existing<T>(&self, write: impl Fn(&Path) -> Result<T, TokenError>) -> Result<T, TokenError> {
        match self.store.as_ref().map(|store| self.change_in_etcd(store, &write)) {
            None | Some(Err(TokenError::Unknown)) => self.change_own(write),
            Some(outcome) => outcome,
        }
    }

    /// Lets `write` change the server's file of tokens, also on a full disk.
    fn change_own<T>(&self, write: impl Fn(&Path) -> Result<T, TokenError>) -> Result<T, TokenError> {
        self.state_dir.reserve().lend(|| write(&self.state_dir.tokens()))
    }

    /// Lets `write` change a copy of the pool's tokens in a file, and puts the result in etcd.
    fn change_in_etcd<T>(
        &self,
        store: &Store,
        write: impl Fn(&Path) -> Result<T, TokenError>,
    ) -> Result<T, TokenError> {
        for _ in 0..MAX_ATTEMPTS {
            let (entries, revision) = store.tokens().map_err(failed)?;
            let (outcome, changed) = self.state_dir.reserve().lend(|| {
                let unwritable = |cause| StoreError::Write { path: self.state_dir.path().into(), cause };
                let folder = tempfile::tempdir_in(self.state_dir.path()).map_err(unwritable)?;
                let copy = folder.path().join("tokens.json");
                tokens::edit(&copy, |stored| stored.clone_from(&entries))?;
                Ok::<_, TokenError>((write(&copy)?, tokens::list(&copy)?))
            })?;
            match store.put_tokens(&changed, revision) {
                Ok(_) => return Ok(outcome),
                Err(RecordsError::Overtaken) => {}
                Err(error) => return Err(failed(error)),
            }
        }
        Err(failed(RecordsError::Overtaken))
    }
}
