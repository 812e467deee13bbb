//! Parses a settings file of `KEY=value` lines, as editors on any system save it.

use std::io;
use std::path::Path;

use crate::disk::durable::missing_is_fine;
use crate::disk::small_file;
use crate::text;

const SIZE_LIMIT: u64 = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Assignment<'a> {
    pub key: &'a str,
    pub value: &'a str,
}

/// The text of `path`, if there is such a file.
pub fn read(path: &Path) -> io::Result<Option<String>> {
    Ok(missing_is_fine(small_file::read(path, SIZE_LIMIT))?.as_deref().map(text::decode))
}

/// Each line that is neither blank nor a comment: its number, and what it sets or what is wrong with it.
pub fn parse(text: &str) -> impl Iterator<Item = (usize, Result<Assignment<'_>, &'static str>)> {
    // A line with NUL bytes is a mistake even if it starts as a comment.
    let is_comment = |line: &str| line.starts_with(['#', ';']) && !line.contains('\0');
    let lines = (1..).zip(text.lines().map(str::trim));
    let lines = lines.filter(move |(_, line)| !line.is_empty() && !is_comment(line));
    lines.map(|(number, line)| (number, parse_line(line)))
}

fn parse_line(text: &str) -> Result<Assignment<'_>, &'static str> {
    const FORM: &str = "expected KEY=value, or a comment that starts with #";
    if text.contains('\0') {
        return Err(
            "the line has NUL bytes, as a power cut can leave; write the file again, as UTF-8",
        );
    }
    let (key, rest) = text.split_once('=').ok_or(FORM)?;
    let key = key.strip_prefix("export ").unwrap_or(key).trim();
    if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
        return Err(FORM);
    }
    let value = parse_value(rest)?;
    if value.contains(char::REPLACEMENT_CHARACTER) {
        return Err("the value is not text; save the file as UTF-8");
    }
    Ok(Assignment { key, value })
}

fn parse_value(text: &str) -> Result<&str, &'static str> {
    for quote in ['"', '\''] {
        if let Some(quoted) = text.trim_start().strip_prefix(quote) {
            let (value, rest) = quoted.split_once(quote).ok_or("the closing quote is missing")?;
            let clean_end = rest.is_empty() || rest.trim_start().starts_with('#');
            return clean_end.then_some(value).ok_or("there is text after the closing quote");
        }
    }
    let comment = [" #", "\t#"].iter().filter_map(|mark| text.find(mark)).min();
    Ok(comment.and_then(|start| text.get(..start)).unwrap_or(text).trim())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{check_size_limit, damaged, seeded};

    fn pairs(content: &[u8]) -> Vec<String> {
        parse(&text::decode(content))
            .map(|(_, found)| format!("{}={}", found.unwrap().key, found.unwrap().value))
            .collect()
    }

    #[test]
    fn an_untidy_file_reads_like_a_clean_one() {
        let utf16: Vec<u8> =
            "\u{feff}A=x y\r\nB=#2".encode_utf16().flat_map(u16::to_le_bytes).collect();
        let files: [&[u8]; 7] = [
            b"A=x y\nB=#2\n",
            b"\xef\xbb\xbfA=x y\r\nB=#2\r\n",
            b"A=x y\rB=#2",
            b"\n  A = x y \t\n\n\n\tB=#2  \n",
            b"# caf\xe9\n; old\nexport A=\"x y\" # why\nB='#2'\n",
            b"A=x y # why\nB=#2\t# why",
            &utf16,
        ];
        for file in files {
            assert_eq!(pairs(file), ["A=x y", "B=#2"], "{}", file.escape_ascii());
        }
    }

    #[test]
    fn a_line_that_could_be_misread_is_refused_by_number() {
        let lines: [&[u8]; 8] =
            [b"\0\0", b"# cut sh\0\0", b"A", b"=1", b"A B=1", b"A=\"x", b"A='x'y", b"A=caf\xe9"];
        for line in lines {
            let file = [b"# fine\r\n", line].concat();
            let file = text::decode(&file);
            assert!(matches!(parse(&file).next(), Some((2, Err(_)))), "{file}");
        }
    }

    #[test]
    fn a_quoted_value_reads_back_in_any_encoding() {
        let value = "[ -!#-~é☃𝄞\t]{0,30}";
        proptest!(seeded(), |(key in "[A-Z_0-9]{1,9}", value in value, end in "\n|\r\n|\r| # why\n")| {
            let text = format!("\u{feff}{key}=\"{value}\"{end}B=2");
            let utf16 = |unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
            for file in [text.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
                prop_assert_eq!(pairs(&file), [format!("{key}={value}"), "B=2".into()]);
            }
        });
    }

    #[test]
    fn a_damaged_file_gives_clean_values_or_names_one_of_its_lines() {
        proptest!(seeded(), |(file in damaged(b"# why\nexport A=\"x y\"\nRELIGHT_B=/some/path # why\n"))| {
            let text = text::decode(&file);
            let line = |number: usize| text.lines().nth(number - 1).unwrap();
            for (number, parsed) in parse(&text) {
                match parsed {
                    Ok(Assignment { key, value }) => {
                        prop_assert!(line(number).contains(key) && line(number).contains(value));
                        prop_assert!(!value.contains(['\0', '\n', '\r', char::REPLACEMENT_CHARACTER]));
                    }
                    Err(_) => prop_assert!(parse(line(number)).all(|(_, alone)| alone.is_err())),
                }
            }
        });
    }

    #[test]
    fn a_file_may_have_64_kib() {
        let file = tempfile::NamedTempFile::new().unwrap();
        check_size_limit(file.path(), b"A=1", 64 << 10, || read(file.path())).unwrap();
    }
}
