//! `outboard dashboard`. The server serves the page; this says where it is, and what to trust there.

use std::process::ExitCode;

use anyhow::Result;
use outboard_link::Address;
use outboard_pool::logging::printable;
use outboard_wire::history::GetSite;

use crate::output;
use crate::target::{Target, ask_all};

#[derive(clap::Args)]
pub struct Args {
    /// Print the certificates in PEM, for curl's --cacert or Prometheus's ca_file
    #[arg(long)]
    certificate: bool,
    #[command(flatten)]
    target: Target,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let answers = ask_all(args.target.servers()?, |server| server.ask(&GetSite {}));
    for (server, site) in &answers.answered {
        if args.certificate {
            site.certificate_pem.lines().try_for_each(|line| output::line(printable(line)))?;
            continue;
        }
        // What this machine dials is what its browser can reach, through a tunnel too.
        let endpoint = match server {
            Address::Tls { endpoint, .. } => endpoint.to_string(),
            _ => printable(&site.endpoint),
        };
        if ["127.0.0.1:", "localhost:", "[::1]:"].iter().any(|local| endpoint.starts_with(local)) {
            output::line(format!("http://{endpoint}/"))?;
        } else {
            output::line(format!("https://{endpoint}/"))?;
            let fingerprint = printable(&site.fingerprint);
            output::line(format!(
                "  Your browser will warn. Go on only if the certificate's SHA-256 is {fingerprint}"
            ))?;
        }
    }
    Ok(answers.conclude())
}
