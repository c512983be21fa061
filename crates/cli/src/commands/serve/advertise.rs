//! The host and port that a server puts in addresses.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use outboard_link::Endpoint;

/// The value of `--advertise`: a host, and perhaps a port.
#[derive(Clone)]
pub struct Advertised {
    host: String,
    port: Option<u16>,
}

impl Advertised {
    /// Returns the endpoint, with `port` if none was given.
    pub fn or_port(&self, port: u16) -> Endpoint {
        Endpoint { host: self.host.clone(), port: self.port.unwrap_or(port) }
    }
}

/// Parses `HOST` or `HOST:PORT`.
pub fn parse_advertise(text: &str) -> Result<Advertised, outboard_link::AddressError> {
    // A text that is an endpoint once it is given any port is a bare host.
    if let Ok(Endpoint { host, .. }) = format!("{text}:1").parse() {
        return Ok(Advertised { host, port: None });
    }
    let Endpoint { host, port } = text.parse()?;
    Ok(Advertised { host, port: Some(port) })
}

/// Returns the endpoint by which others are most likely to reach `bound`. For a wildcard, that has the address of the
/// interface with the default route.
pub fn reachable(bound: SocketAddr) -> Endpoint {
    if !bound.ip().is_unspecified() {
        return bound.into();
    }
    let default_interface = default_route_interface();
    let mut interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    interfaces.retain(|interface| {
        !interface.is_loopback() && !interface.is_link_local() && (interface.ip().is_ipv4() || bound.is_ipv6())
    });
    let best = interfaces
        .iter()
        .min_by_key(|interface| (Some(&interface.name) != default_interface.as_ref(), interface.ip().is_ipv6()));
    let ip = best.map_or(IpAddr::from(Ipv4Addr::LOCALHOST), if_addrs::Interface::ip);
    SocketAddr::new(ip, bound.port()).into()
}

/// Returns the name of the interface whose IPv4 route has the destination 0.0.0.0.
fn default_route_interface() -> Option<String> {
    let routes = std::fs::read_to_string("/proc/net/route").ok()?;
    routes.lines().find_map(|line| {
        let (interface, rest) = line.split_once('\t')?;
        rest.starts_with("00000000\t").then(|| interface.into())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_advertised_port_is_optional() {
        let advertised = |text| parse_advertise(text).map(|it| it.or_port(7).to_string()).ok();
        assert_eq!(
            ["h", "h:9", "[::1]", "[::1]:9"].map(advertised),
            ["h:7", "h:9", "[::1]:7", "[::1]:9"].map(|it| Some(it.into()))
        );
        assert_eq!(["", "h:0", "::1"].map(advertised), [None, None, None]);
    }
}
