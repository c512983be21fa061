//! Writing CSV in which other people's text stays text.

use outboard_base::text::printable;

/// Returns one row of CSV, without a line end.
pub fn csv_line(cells: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    cells.into_iter().map(|cell| csv_cell(cell.as_ref())).collect::<Vec<_>>().join(",")
}

/// Writes a text so that it stays one cell with any separator, and a spreadsheet does not take it for a formula.
/// Control characters are spelt out, except for line ends and tabs.
fn csv_cell(text: &str) -> String {
    let is_number = text.parse::<f64>().is_ok_and(f64::is_finite);
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']) && !is_number;
    let mut cell = String::from(if is_formula { "'" } else { "" });
    for piece in text.split_inclusive(['\n', '\t']) {
        let shown = piece.trim_end_matches(['\n', '\t']);
        cell += &printable(shown);
        cell += &piece[shown.len()..];
    }
    if cell.contains([',', ';', '\t', '\n', '"']) { format!("\"{}\"", cell.replace('"', "\"\"")) } else { cell }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_stay_numbers_and_nothing_becomes_a_formula() {
        assert_eq!(csv_line(["-0.5", "+1e-3", "-1+2", " @A1", "-inf", ""]), "-0.5,+1e-3,'-1+2,' @A1,'-inf,");
        assert_eq!(csv_line(["a;=1", "two\nlines\u{1b}", "\"q\""]), "\"a;=1\",\"two\nlines\\u{1b}\",\"\"\"q\"\"\"");
    }
}
