//! The `KEY=value` format, as editors on any system save it.

use std::path::Path;

use super::Error;
use crate::durable::missing_is_fine;
use crate::small_file;

const SIZE_LIMIT: u64 = 64 << 10;

#[derive(Debug, PartialEq, Eq)]
pub struct Assignment {
    pub line: usize,
    pub key: String,
    pub value: String,
}

/// The assignments in `path`, and none if there is no such file.
pub fn read(path: &Path) -> Result<Vec<Assignment>, Error> {
    let content = missing_is_fine(small_file::read(path, SIZE_LIMIT))?.unwrap_or_default();
    parse(&content).map_err(|(line, problem)| Error::Line {
        path: path.into(),
        line,
        problem: problem.into(),
    })
}

fn parse(content: &[u8]) -> Result<Vec<Assignment>, (usize, &'static str)> {
    let text = crate::text::decode(content);
    let mut assignments = Vec::new();
    for (line, text) in (1..).zip(text.lines()) {
        let text = text.trim();
        if !text.is_empty() && !text.starts_with(['#', ';']) {
            let (key, value) = parse_line(text).map_err(|problem| (line, problem))?;
            assignments.push(Assignment { line, key: key.into(), value: value.into() });
        }
    }
    Ok(assignments)
}

fn parse_line(text: &str) -> Result<(&str, &str), &'static str> {
    const FORM: &str = "expected KEY=value, or a comment that starts with #";
    let (key, rest) = text.split_once('=').ok_or(FORM)?;
    let key = key.strip_prefix("export ").unwrap_or(key).trim();
    if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
        return Err(FORM);
    }
    let value = parse_value(rest)?;
    if value.contains(['\0', char::REPLACEMENT_CHARACTER]) {
        return Err("the value is not text; save the file as UTF-8");
    }
    Ok((key, value))
}

fn parse_value(text: &str) -> Result<&str, &'static str> {
    for quote in ['"', '\''] {
        if let Some(quoted) = text.trim_start().strip_prefix(quote) {
            let (value, rest) = quoted.split_once(quote).ok_or("the closing quote is missing")?;
            let clean_end = rest.is_empty() || rest.trim_start().starts_with('#');
            return if clean_end {
                Ok(value)
            } else {
                Err("there is text after the closing quote")
            };
        }
    }
    if text.trim_start().starts_with(['“', '”', '‘', '’']) {
        return Err("the value has typographic quotes; use \" or none");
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
        parse(content)
            .unwrap()
            .iter()
            .map(|found| format!("{}={}", found.key, found.value))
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
        let lines: [&[u8]; 7] =
            [b"A", b"=1", b"A B=1", b"A=\"x", b"A='x'y", b"A=caf\xe9", "A=“x”".as_bytes()];
        for line in lines {
            let file = [b"# fine\r\n", line].concat();
            assert_eq!(parse(&file).unwrap_err().0, 2, "{}", line.escape_ascii());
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
            let text = crate::text::decode(&file);
            let line = |number: usize| text.lines().nth(number - 1).unwrap();
            match parse(&file) {
                Ok(all) => for Assignment { line: number, key, value } in all {
                    prop_assert!(line(number).contains(&key) && line(number).contains(&value));
                    prop_assert!(!value.contains(['\0', '\n', '\r', char::REPLACEMENT_CHARACTER]));
                },
                Err((number, _)) => prop_assert!(parse(line(number).as_bytes()).is_err()),
            }
        });
    }

    #[test]
    fn a_file_may_have_64_kib() {
        let file = tempfile::NamedTempFile::new().unwrap();
        check_size_limit(file.path(), b"A=1", 64 << 10, || read(file.path())).unwrap();
    }
}
