//! The requests with which an operator manages tokens. The log says who has changed which token.

use std::path::Path;

use outboard_protocol::control::tokens::{
    CreateTokens, ListTokens, RevokeToken, TokenInfo, TokenList, TokensCreated, UpdateToken,
};
use outboard_protocol::control::{Answer, Done, Reason, Refusal};

use super::context::Context;
use crate::pooling::{has_pool_token_as_member, require_head};
use crate::tokens::{TokenError, admin};

/// Lists the stored tokens.
pub fn list(context: &mut Context, request: ListTokens) -> Answer<TokenList> {
    require_manager(context)?;
    admin::list(&context.shared.state_dir.tokens(), request).map_err(refusal)
}

/// Stores new tokens.
pub fn create(context: &mut Context, request: CreateTokens) -> Answer<TokensCreated> {
    let names: Vec<String> = request.tokens.iter().map(|new| new.name.clone()).collect();
    let role = request.role.map_or("tenant".into(), |role| format!("{role:?}").to_lowercase());
    let created = change(context, |path| admin::create(path, request))?;
    for name in names.iter().filter(|name| !created.skipped.contains(name)) {
        log::info!("{} made a token for {name}, as {role}", context.caller.tenant.name);
    }
    Ok(created)
}

/// Changes a token's limits.
pub fn update(context: &mut Context, request: UpdateToken) -> Answer<TokenInfo> {
    let updated = change(context, |path| admin::update(path, request))?;
    log::info!("{} changed the limits of {}", context.caller.tenant.name, updated.name);
    Ok(updated)
}

/// Revokes a token.
pub fn revoke(context: &mut Context, request: RevokeToken) -> Answer<Done> {
    let name = request.name.clone();
    change(context, |path| admin::revoke(path, request))?;
    log::info!("{} revoked the token of {name}", context.caller.tenant.name);
    Ok(Done {})
}

/// Lets `write` change the file of tokens, also on a full disk, if the caller is an operator.
fn change<T>(context: &Context, write: impl FnOnce(&Path) -> Result<T, TokenError>) -> Answer<T> {
    require_manager(context)?;
    let state_dir = &context.shared.state_dir;
    state_dir.reserve().lend(|| write(&state_dir.tokens())).map_err(refusal)
}

/// Refuses all but operators. An operator of the pool means the pool's tokens, which a member does not have to change.
fn require_manager(context: &Context) -> Answer<()> {
    context.require_operator()?;
    if has_pool_token_as_member(context.shared, context.caller) { require_head(context.shared) } else { Ok(()) }
}

fn refusal(error: TokenError) -> Refusal {
    let reason = match error {
        TokenError::Unknown => Reason::NotFound,
        TokenError::Store(_) | TokenError::Random(_) => Reason::Other,
        _ => Reason::Malformed,
    };
    Refusal::new(reason, error.to_string())
}
