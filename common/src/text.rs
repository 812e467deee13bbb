//! Formats text for people, and makes outside text safe to print.

use std::error::Error;
use std::fmt::Display;

/// Escapes control characters, so that a name cannot forge a log line or control a terminal.
pub fn printable(text: &str) -> String {
    escape_controls(text, |control| control.escape_default().to_string())
}

/// The same for serialised JSON, whose own escapes stop at U+001F. Its meaning stays the same.
pub fn printable_json(json: &str) -> String {
    escape_controls(json, |c| if c < ' ' { c.into() } else { format!("\\u{:04x}", u32::from(c)) })
}

/// The characters that change the direction of text count as controls too.
fn escape_controls(text: &str, escape: impl Fn(char) -> String) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            safe += &escape(c);
        } else {
            safe.push(c);
        }
    }
    safe
}

/// At most a line's worth of a text that may be of any length.
pub fn brief(text: &str) -> String {
    shorten(text, 256)
}

/// The first `most` characters of `text`, followed by dots if it has more.
pub fn shorten(text: &str, most: usize) -> String {
    match text.char_indices().nth(most).and_then(|(end, _)| text.get(..end)) {
        Some(start) => format!("{start}..."),
        None => text.into(),
    }
}

/// A name or a path as one word of a shell command, quoted if it needs that.
pub fn shell_word(word: impl Display) -> String {
    let word = word.to_string();
    let quoted = shlex::Quoter::new().allow_nul(true).quote(&word);
    quoted.map(String::from).unwrap_or_default()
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
    let (text, ..) = encoding_rs::UTF_8.decode(content);
    text.replace("\r\n", "\n").replace('\r', "\n")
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
    fn a_word_is_quoted_for_the_shell_only_if_it_needs_that() {
        assert_eq!(["/a/b-1.img", "a b;$(c)"].map(shell_word), ["/a/b-1.img", "'a b;$(c)'"]);
    }

    #[test]
    fn a_cause_is_named_once() {
        let error = anyhow::anyhow!("refused").context("dial: refused").context("cannot list");
        assert_eq!(causes(error.as_ref()), "cannot list: dial: refused");
    }
}
