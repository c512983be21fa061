//! HTTP on the server's one port and on its socket: the dashboard, the API and the metrics.

mod actions;
mod connection;
mod http;
mod metrics;
mod people;
mod routes;
mod servers;
mod views;

pub use connection::serve;
