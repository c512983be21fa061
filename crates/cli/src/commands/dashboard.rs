//! `outboard dashboard`. The server serves the page; this says where it is, and what to trust there.

use std::process::ExitCode;

use anyhow::Result;
use outboard_base::text::printable;
use outboard_link::Address;
use outboard_protocol::control::history::{GetSite, Site};
use serde_json::json;

use crate::output;
use crate::target::{Target, ask_all};

/// The arguments of `outboard dashboard`.
#[derive(clap::Args)]
pub struct Args {
    /// Print the certificates in PEM, for curl's --cacert or Prometheus's ca_file
    #[arg(long)]
    certificate: bool,
    /// Print JSON
    #[arg(long, conflicts_with = "certificate")]
    json: bool,
    #[command(flatten)]
    target: Target,
}

/// Returns the address of a server's dashboard. On this machine it needs no TLS, and so no warning in the browser.
fn url(server: &Address, site: &Site) -> String {
    // What this machine dials is what its browser can reach, through a tunnel too.
    let endpoint = match server {
        Address::Tls { endpoint, .. } => endpoint.to_string(),
        _ => printable(&site.endpoint),
    };
    let is_local = ["127.0.0.1:", "localhost:", "[::1]:"].iter().any(|local| endpoint.starts_with(local));
    format!("{}://{endpoint}/", if is_local { "http" } else { "https" })
}

fn print(server: &Address, site: &Site) -> Result<()> {
    let url = url(server, site);
    let fingerprint = printable(&site.fingerprint);
    output::line(&url)?;
    if url.starts_with("https:") {
        output::line(format!("  Your browser will warn. Go on only if the certificate's SHA-256 is {fingerprint}"))?;
    }
    Ok(())
}

/// Prints each server's dashboard, or its certificate.
pub fn run(args: Args) -> Result<ExitCode> {
    let answers = ask_all(args.target.servers()?, |server| server.ask(&GetSite {}));
    if args.json {
        let rows = answers.answered.iter().map(|(server, site)| {
            json!({ "server": server.to_string(), "url": url(server, site), "fingerprint": site.fingerprint })
        });
        output::json(&json!({ "dashboards": rows.collect::<Vec<_>>(), "unreachable": answers.unreachable }))?;
        return Ok(answers.conclude());
    }
    for (server, site) in &answers.answered {
        if args.certificate {
            for line in site.certificate_pem.lines() {
                output::line(printable(line))?;
            }
        } else {
            print(server, site)?;
        }
    }
    Ok(answers.conclude())
}
