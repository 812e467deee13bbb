//! Kubernetes quantities, as numbers of bytes.

pub const MIB: u64 = 1 << 20;

const MAX_LENGTH: usize = 64;
const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
/// The powers of 1000, from -3 on.
const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];

/// Rounds up to a whole byte. Returns `None` if the text is not a quantity, is negative, or exceeds
/// an `i64`.
pub fn parse(text: &str) -> Option<u64> {
    if text.len() > MAX_LENGTH {
        return None;
    }
    let text = text.strip_prefix('+').unwrap_or(text);
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, suffix) = text.split_at_checked(digits)?;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let mut value: u128 = format!("{whole}{fraction}").parse().ok()?;
    let mut exponent = -i32::try_from(fraction.len()).ok()?;

    if let Some((power, _)) = (1..).zip(BINARY).find(|(_, name)| *name == suffix) {
        value = value.checked_mul(1024_u128.pow(power))?;
    } else if let Some((power, _)) = (-3..).zip(DECIMAL).find(|(_, name)| *name == suffix) {
        exponent += 3 * power;
    } else {
        exponent = exponent.checked_add(suffix.strip_prefix(['e', 'E'])?.parse().ok()?)?;
    }
    let scale = 10_u128.checked_pow(exponent.unsigned_abs())?;
    let bytes = if exponent < 0 { value.div_ceil(scale) } else { value.checked_mul(scale)? };
    u64::try_from(i64::try_from(bytes).ok()?).ok()
}

/// The shortest quantity that is exactly `bytes`.
pub fn exact(bytes: u64) -> String {
    let units = (1..=6).zip(BINARY).map(|(power, name)| (1024_u64.pow(power), name));
    match units.filter(|(unit, _)| bytes > 0 && bytes.is_multiple_of(*unit)).last() {
        Some((unit, name)) => format!("{}{name}", bytes / unit),
        None => bytes.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use common::testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_notation_is_read() {
        for (text, bytes) in [
            ("0", 0),
            ("1Gi", 1 << 30),
            ("1.5Gi", 3 << 29),
            (".5Ki", 512),
            ("+2.k", 2000),
            ("1G", 1_000_000_000),
            ("1E", 1_000_000_000_000_000_000),
            ("1E3", 1000),
            ("15e-1", 2),
            ("1288490188800m", 1_288_490_189),
        ] {
            assert_eq!(parse(text), Some(bytes), "{text}");
        }
    }

    #[test]
    fn what_is_no_size_is_refused() {
        for text in [
            "",
            ".",
            "Gi",
            "-1",
            "1GB",
            "1gi",
            "1 Gi",
            "1.2.3",
            "8Ei",
            "1e99",
            "1e-2147483648",
            "1é",
        ] {
            assert_eq!(parse(text), None, "{text}");
        }
    }

    #[test]
    fn a_quantity_may_have_64_bytes_and_no_exponent_is_worked_out() {
        assert_eq!(
            [format!("{:064}", 1), format!("{:065}", 1)].map(|it| parse(&it)),
            [Some(1), None]
        );
        assert_eq!(["1e2147483647", "0.1e-2147483648", "1e99999999999"].map(parse), [None; 3]);
    }

    #[test]
    fn sizes_are_written_briefly() {
        assert_eq!([0, 1000, 1536 * MIB].map(exact), ["0", "1000", "1536Mi"]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn what_is_written_reads_back(number in 0_u64..1 << 23, shift in 0_u32..40) {
            prop_assert_eq!(parse(&exact(number << shift)), Some(number << shift));
        }

        #[test]
        fn a_decimal_is_never_misread(text in damaged(b"1234.5678e3")) {
            let text = String::from_utf8_lossy(&text);
            if let (Some(bytes), Ok(number)) = (parse(&text), text.parse::<f64>()) {
                let excess = bytes as f64 - number;
                prop_assert!((-number / 1e12..=1.0 + number / 1e12).contains(&excess));
            }
        }

        #[test]
        fn no_text_gives_a_size_beyond_the_protocols(text in "[-+.0-9]{0,45}[eEKMGimé]{0,2}[-0-9]{0,11}") {
            prop_assert!(parse(&text).is_none_or(|bytes| i64::try_from(bytes).is_ok()));
        }
    }
}
