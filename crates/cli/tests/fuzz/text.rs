//! What users type and paste.

use outboard_base::units::{Size, parse_duration};
use outboard_link::Address;

use crate::mutate::fuzz;

#[test]
fn an_address_reads_back_as_itself_and_its_token_is_never_shown() {
    const TOKEN: &str = "zq7Kx-9w_3.Vb~J5";
    let seeds = ["gpu.example:7462", "192.0.2.1:1", "[2001:db8::1]:65535"]
        .map(|place| format!(" 'outboard://{TOKEN}@{place}/{}'\r\n", "0a".repeat(32)));
    let seeds = [&seeds[..], &["unix:/run/outboard.sock".into()]].concat();
    let words = ["@", ":", "/", "[", "]", "\"", " ", ",", "%", "é", "\u{feff}", "\0", "outboard://", "unix:"];
    fuzz(50_000, &seeds, &words, |bytes| {
        let text = String::from_utf8_lossy(bytes);
        let parsed = text.parse::<Address>();
        let shown = match &parsed {
            Ok(address) => {
                assert_eq!(address.with_token().parse::<Address>().ok().as_ref(), Some(address));
                format!("{address} {address:?}")
            }
            Err(error) => error.to_string(),
        };
        let is_token =
            parsed.as_ref().map_or(true, |address| address.token().is_some() && text.matches(TOKEN).count() == 1);
        assert!(!(is_token && shown.contains(TOKEN)), "{shown}");
        parsed.is_ok()
    });
}

#[test]
fn a_size_reads_back_as_itself() {
    fuzz(20_000, &["8G", "1.5 GiB", "50%", "512MiB"], &["-", ".", "e9", "inf", "NaN", "T", "%", "é"], |bytes| {
        let Ok(size) = String::from_utf8_lossy(bytes).parse::<Size>() else { return false };
        assert_eq!(size.exact().parse::<Size>().ok(), Some(size));
        assert!(!matches!(size, Size::Percent(_)) || size.of(1 << 40) <= 1 << 40);
        true
    });
}

#[test]
fn a_time_can_be_added_to_the_clock() {
    fuzz(20_000, &["90", "10m", "2h", "30d"], &["-", ".", "e9", "inf", "NaN", "ms", "d", "é"], |bytes| {
        let Ok(time) = parse_duration(&String::from_utf8_lossy(bytes)) else { return false };
        assert!(std::time::Instant::now().checked_add(time).is_some());
        true
    });
}
