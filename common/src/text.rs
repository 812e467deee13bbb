//! Text for people, made from words that others chose.

use std::error::Error;

/// Escapes control characters, so that a name cannot forge a log line or steer a terminal.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if steers(character) {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

/// The same for serialised JSON, whose own escapes stop at U+001F. Its meaning stays the same.
pub fn printable_json(json: &str) -> String {
    let escape =
        |c: char| if c > ' ' && steers(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    json.chars().map(escape).collect()
}

fn steers(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// At most a line's worth of text that may be of any length.
pub fn brief(text: &str) -> String {
    match text.char_indices().nth(256).and_then(|(end, _)| text.get(..end)) {
        Some(start) => format!("{start}..."),
        None => text.into(),
    }
}

/// An error and its causes on one line, without those that the line already quotes.
pub fn causes(error: &dyn Error) -> String {
    let mut line = error.to_string();
    for cause in std::iter::successors(error.source(), |&cause| cause.source()) {
        let cause = cause.to_string();
        if !line.contains(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    line
}

/// "1 pod", "2 pods".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A text file as any editor may have saved it, with plain line ends and no byte order mark.
///
/// It is lossy, so that a comment may be in any encoding.
pub fn decode(content: &[u8]) -> String {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match content {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8_lossy(content).into_owned(),
    };
    text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{feff}', "")
}

/// A number of bytes in Kubernetes' units, rounded down to one decimal.
pub fn size(bytes: u64) -> String {
    let names = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
    let units = (1..=6).zip(names).map(|(power, name)| (1024_u64.pow(power), name));
    match units.take_while(|(unit, _)| bytes >= *unit).last() {
        Some((unit, name)) => match bytes % unit * 10 / unit {
            0 => format!("{}{name}", bytes / unit),
            tenths => format!("{}.{tenths}{name}", bytes / unit),
        },
        None => bytes.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_rounded_down() {
        let sizes = [1000, 1536 << 20, (2 << 30) + 1, u64::MAX].map(size);
        assert_eq!(sizes, ["1000", "1.5Gi", "2Gi", "15.9Ei"]);
    }

    #[test]
    fn control_characters_are_escaped_and_letters_are_kept() {
        assert_eq!(printable("é\n\t\x1b[2J\u{202e}"), r"é\n\t\u{1b}[2J\u{202e}");
    }

    #[test]
    fn json_is_escaped_further_and_means_the_same() {
        let name = "é\x7f\u{9b}\u{202e}\n";
        let json = printable_json(&serde_json::to_string(name).unwrap());
        assert_eq!(json, r#""é\u007f\u009b\u202e\n""#);
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), name);
    }

    #[test]
    fn a_cause_is_named_once() {
        let error = anyhow::anyhow!("refused").context("dial: refused").context("cannot list");
        assert_eq!(causes(error.as_ref()), "cannot list: dial: refused");
    }
}
