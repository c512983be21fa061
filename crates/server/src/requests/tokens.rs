//! The requests with which an operator manages tokens. The log says who has changed which token.

use outboard_protocol::control::tokens::{
    CreateTokens, ListTokens, RevokeToken, TokenInfo, TokenList, TokensCreated, UpdateToken,
};
use outboard_protocol::control::{Answer, Done, Reason, Refusal};

use super::context::Context;
use crate::membership::TokenPlace;
use crate::pooling::{is_of_pool, require_head};
use crate::tokens::TokenError;

/// Lists the stored tokens.
pub fn list(context: &mut Context, request: ListTokens) -> Answer<TokenList> {
    place(context)?.list(request).map_err(refusal)
}

/// Stores new tokens.
pub fn create(context: &mut Context, request: CreateTokens) -> Answer<TokensCreated> {
    let names: Vec<String> = request.tokens.iter().map(|new| new.name.clone()).collect();
    let role = request.role.map_or("tenant".into(), |role| format!("{role:?}").to_lowercase());
    let created = place(context)?.create(request).map_err(refusal)?;
    for name in names.iter().filter(|name| !created.skipped.contains(name)) {
        log::info!("{} made a token for {name}, as {role}", context.caller.tenant.name);
    }
    Ok(created)
}

/// Changes a token's limits.
pub fn update(context: &mut Context, request: UpdateToken) -> Answer<TokenInfo> {
    let updated = place(context)?.update(request).map_err(refusal)?;
    log::info!("{} changed the limits of {}", context.caller.tenant.name, updated.name);
    Ok(updated)
}

/// Revokes a token.
pub fn revoke(context: &mut Context, request: RevokeToken) -> Answer<Done> {
    let name = request.name.clone();
    place(context)?.revoke(request).map_err(refusal)?;
    log::info!("{} revoked the token of {name}", context.caller.tenant.name);
    Ok(Done {})
}

/// Returns the tokens that the caller manages, if it is an operator.
fn place(context: &Context) -> Answer<TokenPlace> {
    context.require_operator()?;
    let (shared, caller) = (context.shared, context.caller);
    if !is_of_pool(shared, caller) {
        return Ok(TokenPlace::own(&shared.state_dir));
    }
    let place = TokenPlace::of(&shared.state_dir).map_err(refusal)?;
    // An operator of the pool means the pool's tokens, and not a member's own.
    if !place.is_in_etcd() && caller.stored_hash().is_some() {
        require_head(shared)?;
    }
    Ok(place)
}

fn refusal(error: TokenError) -> Refusal {
    let reason = match error {
        TokenError::Unknown => Reason::NotFound,
        TokenError::Store(_) | TokenError::Pool(_) | TokenError::Random(_) => Reason::Other,
        _ => Reason::Malformed,
    };
    Refusal::new(reason, error.to_string())
}
