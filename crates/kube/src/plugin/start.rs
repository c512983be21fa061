//! Starting the plugin.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::api::Api;
use super::grants::Grants;
use super::node::Node;
use super::settings::Settings;
use super::{claims, service, upkeep};
use crate::mounted::{self, WriteLibraries};

/// Runs the plugin. It returns only if it cannot start, or cannot make its socket.
pub fn run(settings: Settings, write_libraries: WriteLibraries) -> Result<Infallible> {
    let api = Api::of_this_pod()?;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let grants = Grants::open(&settings.folder.join("grants"))?;
    mounted::write_client(&settings.client_folder(), write_libraries)?;
    let node = Arc::new(Node::new(settings, runtime.handle().clone(), api, grants));
    upkeep::start(node.clone()).context("cannot start a thread")?;
    if node.settings.takes_claims {
        claims::start(node.clone())?;
    }
    runtime.block_on(service::serve(node))
}
