//! Checks whether the program that owns a file could parse it. If it could not, the file is torn.
//!
//! A wrong checksum or an unknown field does not count, because a newer release may have written it.

use std::collections::BTreeMap;
use std::time::SystemTime;

use common::pem;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

/// Go reads `null` into any structure, and bytes that are not UTF-8 into any string.
pub fn is_json_object(content: &[u8]) -> bool {
    is_json_that_starts(content, b"{n")
}

/// Also checks the few fields whose types are known for every release.
pub fn is_kubelet_state(content: &[u8]) -> bool {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    #[expect(dead_code, reason = "only their types matter")]
    struct Known<Entries> {
        checksum: Option<u64>,
        policy_name: Option<String>,
        default_cpu_set: Option<String>,
        entries: Option<Entries>,
    }
    fn parses<Entries: DeserializeOwned>(text: &str) -> bool {
        serde_json::from_str::<Option<Known<Entries>>>(text).is_ok()
    }
    let text = String::from_utf8_lossy(content);
    // The entries are a list in the older form of `dra_manager_state`, and a map everywhere else.
    is_json_object(content)
        && (parses::<BTreeMap<String, IgnoredAny>>(&text) || parses::<Vec<IgnoredAny>>(&text))
}

pub fn is_json_array_or_object(content: &[u8]) -> bool {
    is_json_that_starts(content, b"[{n")
}

/// Whether it is the start of some JSON, or has zeros in place of a lost block. A typing mistake is neither.
pub fn is_cut_short(content: &[u8]) -> bool {
    let written = content.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    let start = content.get(..written).unwrap_or_default();
    let is_unfinished =
        |text: &[u8]| serde_json::from_slice::<IgnoredAny>(text).is_err_and(|error| error.is_eof());
    // serde_json calls a number that ends after its sign or its point a mistake, so it gets a digit.
    is_unfinished(start)
        || is_unfinished(&[start, b"0"].concat())
        || start.windows(4).any(|bytes| bytes == [0; 4])
}

fn is_json_that_starts(content: &[u8], starts: &[u8]) -> bool {
    content.trim_ascii_start().first().is_some_and(|first| starts.contains(first))
        && serde_json::from_slice::<IgnoredAny>(content).is_ok()
}

/// What the kubelet needs to have a driver unpublish a volume.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VolumeRecord {
    pub driver: String,
    pub handle: String,
}

/// The kubelet decodes the first value of a `vol_data.json`, and ignores what follows.
pub fn volume_record(content: &[u8]) -> Option<VolumeRecord> {
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    struct Fields {
        driver_name: Option<String>,
        volume_handle: Option<String>,
    }
    let text = String::from_utf8_lossy(content);
    let mut values = serde_json::Deserializer::from_str(&text).into_iter::<IgnoredAny>();
    values.next()?.ok()?;
    let first =
        text.get(..values.byte_offset()).filter(|it| it.trim_start().starts_with(['{', 'n']))?;
    // A field of the wrong type does not make the file torn, but then it names no driver.
    let fields: Fields = serde_json::from_str(first).unwrap_or_default();
    Some(VolumeRecord {
        driver: fields.driver_name.unwrap_or_default(),
        handle: fields.volume_handle.unwrap_or_default(),
    })
}

/// The container in a host-local lease: an ID, and from CNI 0.8 on a line with the interface.
pub fn lease_holder(content: &[u8]) -> Option<&str> {
    let mut lines = str::from_utf8(content).ok()?.trim().lines();
    let id = lines.next()?;
    let is_id = id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
    (is_id && !lines.any(|line| line.contains(char::is_control))).then_some(id)
}

pub fn has_certificate(content: &[u8]) -> bool {
    pem::block(content, pem::CERTIFICATE).is_some()
}

pub fn has_private_key(content: &[u8]) -> bool {
    pem::block(content, pem::PRIVATE_KEY).is_some()
}

/// When the first certificate in `content` expires.
pub fn expiry(content: &[u8]) -> Option<SystemTime> {
    Some(pem::certificate(content)?.not_after)
}

/// The kubelet names the issuer of a certificate that it makes for itself `HOST-ca@TIME`.
pub fn is_self_signed(certificate: &[u8]) -> bool {
    pem::block(certificate, pem::CERTIFICATE)
        .is_some_and(|der| der.windows(4).any(|it| it == b"-ca@"))
}

#[cfg(test)]
mod tests {
    use common::testing::{damaged, seeded, tears};
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;

    #[test]
    fn every_tear_is_seen_and_the_whole_file_is_not_taken_for_one() {
        let key = "-----BEGIN EC PRIVATE KEY-----\nMAMC\nAQE=\n-----END EC PRIVATE KEY-----\n";
        let record = |content: &[u8]| volume_record(content).is_some();
        for (whole, parses) in [
            (r#"{"policyName":"none","checksum":1}"#, &is_json_object as &dyn Fn(&[u8]) -> bool),
            (r#"[{"Conf":{}}]"#, &is_json_array_or_object),
            ("{\"driverName\":\"d\"}\n", &record),
            (key, &has_private_key),
        ] {
            assert!(parses(whole.as_bytes()), "{whole}");
            assert!(parses(whole.replace('\n', "\r\n").as_bytes()), "{whole}");
            for torn in tears(whole.as_bytes()) {
                assert!(!parses(&torn), "{}", torn.escape_ascii());
            }
        }
        assert!(!has_certificate(key.as_bytes()));
        assert!(!has_private_key(key.replace("AQE=\n", "").as_bytes()));
    }

    #[test]
    fn a_file_is_cut_short_wherever_it_stops_and_never_by_a_typing_mistake() {
        let whole = r#"{"name": "é\u00e9", "plugins": [{"mtu": -1.5e3, "a": true, "b": null}]}"#;
        for torn in tears(whole.as_bytes()) {
            assert!(is_cut_short(&torn), "{}", torn.escape_ascii());
        }
        assert!(is_cut_short(b"\0\0\0\0: 1}"));
        for other in [whole, r#"{"name": "a",}"#, r#"{"name": "a"}}"#, "# off", "name: a"] {
            assert!(!is_cut_short(other.as_bytes()), "{other}");
        }
    }

    #[test]
    fn what_go_would_read_is_sound() {
        let deep = format!("{{\"a\":{}{}}}", "[".repeat(500), "]".repeat(500));
        for sound in [&b" {\"future\":1e999}\n"[..], b"null", b"{\"a\":\"\xff\"}", deep.as_bytes()]
        {
            assert!(is_json_object(sound), "{}", sound.escape_ascii());
        }
        for torn in ["[]", "7", "{}{}", "{}\0", "\u{feff}{}"] {
            assert!(!is_json_object(torn.as_bytes()), "{torn}");
        }
        assert!(is_kubelet_state(br#"{"checksum":1,"entries":null,"new":[]}"#));
        assert!(is_kubelet_state(
            br#"{"version":"v1","entries":[{"ClaimName":"a"}],"checksum":1}"#
        ));
        assert!(!is_kubelet_state(br#"{"entries":7}"#));
        assert!(!is_kubelet_state(br#"{"checksum":1.53318690}"#));
        let record = volume_record(b"{\"driverName\":\"d\",\"volumeHandle\":\"h\"}\nold tail");
        assert_eq!(record, Some(VolumeRecord { driver: "d".into(), handle: "h".into() }));
    }

    #[test]
    fn a_lease_names_its_holder() {
        for lease in ["ab12\r\neth0", "ab12", "ab12\n"] {
            assert_eq!(lease_holder(lease.as_bytes()), Some("ab12"));
        }
        for torn in ["", "\r\n", "ab\0\0", "ab12\r\ne\0\0", "{ junk"] {
            assert_eq!(lease_holder(torn.as_bytes()), None, "{torn:?}");
        }
    }

    #[test]
    fn damage_is_a_tear_exactly_when_a_full_parser_finds_no_object() {
        let whole = br#"{"driverName":"d","volumeHandle":"h","more":[true,{"a":"b"}]}"#;
        proptest!(seeded(), |(content in damaged(whole))| {
            let text = String::from_utf8_lossy(&content);
            let first = serde_json::Deserializer::from_str(&text).into_iter::<Value>().next();
            let first = first.and_then(Result::ok).filter(|it| it.is_object() || it.is_null());
            let record = first.as_ref().map(|first| {
                let field = |name: &str| first[name].as_str().unwrap_or_default().to_owned();
                VolumeRecord { driver: field("driverName"), handle: field("volumeHandle") }
            });
            prop_assert_eq!(volume_record(&content), record);
            let is_whole = first.is_some() && serde_json::from_str::<Value>(&text).is_ok();
            prop_assert_eq!([is_json_object(&content), is_kubelet_state(&content)], [is_whole; 2]);
        });
    }

    #[test]
    fn depth_and_vast_numbers_are_no_tears() {
        for value in ["[".repeat(200_000) + &"]".repeat(200_000), "1e999999999".into()] {
            let content = format!(r#"{{"driverName":"d","entries":{{"a":{value}}}}}"#).into_bytes();
            assert!(is_kubelet_state(&content) && is_json_array_or_object(&content));
            assert_eq!(volume_record(&content).unwrap().driver, "d");
        }
    }

    #[test]
    fn a_damaged_lease_names_a_plain_id_from_its_first_line_or_nobody() {
        proptest!(seeded(), |(lease in damaged(b"0123456789abcdef\r\neth0"))| {
            if let Some(id) = lease_holder(&lease) {
                prop_assert!(!id.is_empty() && id.bytes().all(|byte| byte.is_ascii_graphic()));
                prop_assert!(str::from_utf8(&lease).unwrap().trim_start().starts_with(id));
                prop_assert!(!lease.contains(&0));
            }
        });
    }

    #[test]
    fn a_damaged_block_hides_no_sound_one() {
        let sound = b"\n-----BEGIN CERTIFICATE-----\nMAMCAQE=\n-----END CERTIFICATE-----\n";
        proptest!(seeded(), |(junk in damaged(sound))| {
            prop_assert!(has_certificate(&[&junk[..], sound].concat()));
            prop_assert!(has_certificate(&[sound, &junk[..]].concat()) && !has_private_key(&junk));
        });
    }
}
