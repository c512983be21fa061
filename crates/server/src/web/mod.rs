//! HTTP on the server's one port and on its socket: the dashboard, the API and the metrics.

mod connection;
mod http;
mod metrics;
mod routes;

pub use connection::serve;
