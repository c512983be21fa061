//! `outboard token create`. Tokens are made here, so a server never sends one.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use outboard_base::text;
use outboard_link::{Address, Token};
use outboard_protocol::control::Secret;
use outboard_protocol::control::tokens::{CreateTokens, IfExists, Limits, NewToken, Role};
use outboard_server::membership::TokenPlace;
use outboard_server::tokens;
use outboard_spreadsheet::csv_line;

use super::limits::LimitOptions;
use super::people::{self, Person};
use super::place::{Location, Place, PlaceOptions};
use crate::commands::serve::{Advertised, parse_advertise};
use crate::output;

/// The arguments of `outboard token create`.
#[derive(clap::Args)]
#[command(after_help = "By default a token has no memory limit, has a weight of 1, and never expires.")]
pub struct Args {
    /// The tenant's name, as listings show it
    #[arg(required_unless_present = "from_csv")]
    name: Option<String>,
    /// Make a token for each person in this CSV file, and print their addresses as CSV. Its columns are name, and any
    /// of email, memory, weight, gpus, reserve and expires; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["name", "from", "operator", "issuer", "observer"])]
    from_csv: Option<PathBuf>,
    #[command(flatten)]
    limits: LimitOptions,
    /// Let it see and end everyone's sessions, manage tokens, and drain and stop the server
    #[arg(long)]
    operator: bool,
    /// Let it make the tokens of Kubernetes pods and run no programs, for `device-plugin`
    #[arg(long, conflicts_with_all = ["operator", "observer", "memory", "weight", "class", "gpus", "reserve", "mps"])]
    issuer: bool,
    /// Let it see everyone's sessions and metrics, change nothing and run no programs
    #[arg(long, conflicts_with_all = ["operator", "memory", "weight", "class", "gpus", "reserve", "mps"])]
    observer: bool,
    /// Take the token from this file, such as a mounted secret, and print no address
    #[arg(long, value_name = "FILE", conflicts_with = "advertise")]
    from: Option<PathBuf>,
    /// Revoke any token that has this name, and keep those of its limits that are not given anew
    #[arg(long)]
    replace: bool,
    /// What the address should name [default: what the server advertises]
    #[arg(long, value_name = "HOST[:PORT]", value_parser = parse_advertise)]
    advertise: Option<Advertised>,
    #[command(flatten)]
    place: PlaceOptions,
}

/// Makes one token, or one for each person of a list.
pub fn run(args: Args) -> Result<()> {
    let roles = [(args.operator, Role::Operator), (args.issuer, Role::Issuer), (args.observer, Role::Observer)];
    let role = roles.into_iter().find(|(is_given, _)| *is_given).map(|(_, role)| role);
    let limits = Limits::from(args.limits);
    let mut place = args.place.open()?;
    if let Some(path) = &args.from_csv {
        let people = people::read(path, &limits)?;
        let location = place.locate(args.advertise)?;
        return create_for_people(&mut place, &location, people, args.replace);
    }

    let name = args.name.context("give the tenant's name")?;
    let if_exists = if args.replace { IfExists::Replace } else { IfExists::Refuse };
    let request = |token: &Token| CreateTokens { tokens: vec![new_token(&name, token, &limits)], role, if_exists };
    if let Some(path) = &args.from {
        store(&mut place, request(&read(path)?))?;
        return output::line(format!("Stored the token of {name}"));
    }
    let location = place.locate(args.advertise)?;
    let token = tokens::generate()?;
    store(&mut place, request(&token))?;
    warn_of_guess(&location);
    output::line(address(&location, token))
}

/// Makes the tokens of `people`, and prints their addresses. Without `replace`, those who have a token keep it, so a
/// list can be given again when it has grown.
fn create_for_people(place: &mut Place, location: &Location, people: Vec<Person>, replace: bool) -> Result<()> {
    let secrets = people.iter().map(|_| tokens::generate()).collect::<Result<Vec<Token>, _>>()?;
    let tokens = people.iter().zip(&secrets).map(|(person, token)| new_token(&person.name, token, &person.limits));
    let if_exists = if replace { IfExists::Replace } else { IfExists::Skip };
    let skipped = store(place, CreateTokens { tokens: tokens.collect(), role: None, if_exists })?;
    if !skipped.is_empty() {
        output::note(format!(
            "these people keep the tokens and limits that they have: {}; use `token update`, or --replace",
            skipped.join(", ")
        ));
    }
    warn_of_guess(location);

    let has_emails = people.iter().any(|person| person.email.is_some());
    output::line(if has_emails { "name,email,address" } else { "name,address" })?;
    for (person, token) in people.into_iter().zip(secrets).filter(|(person, _)| !skipped.contains(&person.name)) {
        let cells = [Some(person.name), person.email, Some(address(location, token))];
        output::line(csv_line(cells.into_iter().flatten()))?;
    }
    Ok(())
}

/// Stores tokens, and returns the names of the tenants that keep their old ones.
fn store(place: &mut Place, request: CreateTokens) -> Result<Vec<String>> {
    let created = place.change(request, TokenPlace::create)?;
    for note in created.notes {
        output::note(note);
    }
    Ok(created.skipped)
}

fn new_token(name: &str, token: &Token, limits: &Limits) -> NewToken {
    NewToken { name: name.into(), token: Secret(token.reveal().into()), limits: limits.clone() }
}

fn address(location: &Location, token: Token) -> String {
    Address::Tls { token, endpoint: location.endpoint.clone(), fingerprint: location.fingerprint }.with_token()
}

fn warn_of_guess(location: &Location) {
    if let Some(warning) = &location.warning {
        log::warn!("{warning}");
    }
}

/// Reads a file that holds only a token.
pub fn read(path: &Path) -> Result<Token> {
    let unreadable = || format!("cannot read {}", path.display());
    let bytes = std::fs::read(path).with_context(unreadable)?;
    let token = text::decode(&bytes).with_context(unreadable)?.trim().parse();
    let is_csv = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("csv"));
    let hint = if is_csv { "; for a list of people, give --from-csv" } else { "" };
    token.map_err(|_| anyhow!("{} must hold only a token, of letters, digits and -._~{hint}", path.display()))
}
