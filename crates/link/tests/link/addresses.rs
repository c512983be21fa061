//! Addresses and preambles.

use outboard_link::*;

const PRINT: &str = "00ff102030405060708090a0b0c0d0e0f1e2d3c4b5a69788796a5b4c3d2e1f01";

#[test]
fn addresses_parse_back_and_show_no_token() {
    for endpoint in ["gpu-1.example.invalid:7", "127.0.0.1:65535", "[::1]:443", "[fe80::1%eth0]:1"] {
        let text = format!("outboard://s3cret@{endpoint}/{PRINT}");
        let address: Address = format!("\u{feff} \"{text}\"\r\n").parse().unwrap();
        assert_eq!((address.with_token(), address.to_string()), (text, endpoint.into()));
        assert_eq!(address.token().unwrap().reveal(), "s3cret");
        assert!(!format!("{address:?}").contains("s3cret"));
    }
    assert_eq!("'unix:/run/a b.sock'".parse(), Ok(Address::Unix("/run/a b.sock".into())));
    assert_eq!(PRINT.to_uppercase().parse::<Fingerprint>().unwrap().to_string(), PRINT);
}

#[test]
fn malformed_addresses_name_the_part_at_fault() {
    use AddressError::*;
    let cases = [
        (String::new(), Scheme),
        (format!("https://s3cret@host:1/{PRINT}"), Scheme),
        (format!("outboard://host:1/{PRINT}"), Token),
        (format!("outboard://@host:1/{PRINT}"), Token),
        (format!("outboard://s3cret@:1/{PRINT}"), Host),
        (format!("outboard://a@s3cret@host:1/{PRINT}"), Host),
        (format!("outboard://s3cret@::1:1/{PRINT}"), Host),
        (format!("outboard://s3cret@[host]:1/{PRINT}"), Host),
        (format!("outboard://s3cret@[::1]/{PRINT}"), Port),
        (format!("outboard://s3cret@host/{PRINT}"), Port),
        (format!("outboard://s3cret@host:0/{PRINT}"), Port),
        (format!("outboard://s3cret@host:65536/{PRINT}"), Port),
        ("outboard://s3cret@host:1".into(), Fingerprint),
        (format!("outboard://s3cret@host:1/{}", &PRINT[1..]), Fingerprint),
        (format!("outboard://s3cret@host:1/é{}", &PRINT[2..]), Fingerprint),
        ("unix:".into(), Path),
        (format!("unix:/{}", "x".repeat(107)), Path),
        ("unix:outboard://s3cret@host:1".into(), Path),
    ];
    for (text, error) in cases {
        assert_eq!(text.parse::<Address>(), Err(error), "{text}");
    }
}

#[test]
fn preambles_keep_their_layout() {
    let calls = Preamble::Calls(SessionId(*b"0123456789abcdef"));
    assert_eq!(&calls.to_bytes(), b"OUTBOARD\x01\0\x02\0\0\0\0\x000123456789abcdef");
    assert_eq!(&Refusal::Busy.to_bytes(), b"OUTBOARD\x01\0\x03\0");
    for preamble in [calls, Preamble::Control] {
        assert_eq!(Preamble::parse(&preamble.to_bytes()), Ok(preamble));
    }
    for (at, error) in [(0, PreambleError::Foreign), (8, PreambleError::Version(9)), (10, PreambleError::Kind(9))] {
        let mut bytes = calls.to_bytes();
        bytes[at] = 9;
        assert_eq!(Preamble::parse(&bytes), Err(error));
    }
    assert!(Preamble::may_start_with(b"OUT") && !Preamble::may_start_with(b"OPTIONS"));
}
