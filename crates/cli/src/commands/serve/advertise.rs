//! The host and port that a server puts in addresses.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use outboard_link::Endpoint;

#[derive(Clone)]
pub struct Advertised {
    host: String,
    port: Option<u16>,
}

impl Advertised {
    pub fn or_port(&self, port: u16) -> Endpoint {
        Endpoint { host: self.host.clone(), port: self.port.unwrap_or(port) }
    }
}

pub fn parse_advertise(text: &str) -> Result<Advertised, outboard_link::AddressError> {
    let bare = format!("{text}:1").parse().map(|Endpoint { host, .. }| Advertised { host, port: None });
    bare.or_else(|_| text.parse().map(|Endpoint { host, port }| Advertised { host, port: Some(port) }))
}

/// What others are most likely to reach `bound` by: for a wildcard, the address on the way out of this machine.
pub fn reachable(bound: SocketAddr) -> Endpoint {
    if !bound.ip().is_unspecified() {
        return bound.into();
    }
    let routes = std::fs::read_to_string("/proc/net/route").unwrap_or_default();
    let way_out =
        routes.lines().find_map(|line| Some(line.split_once("\t00000000\t")?.0).filter(|it| !it.contains('\t')));
    let usable =
        |it: &if_addrs::Interface| !it.is_loopback() && !it.is_link_local() && (it.ip().is_ipv4() || bound.is_ipv6());
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter().filter(usable);
    let best = interfaces.min_by_key(|it| (Some(it.name.as_str()) != way_out, it.ip().is_ipv6()));
    SocketAddr::new(best.map_or(IpAddr::from(Ipv4Addr::LOCALHOST), |it| it.ip()), bound.port()).into()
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
