//! What the unit tests share.

use std::path::Path;

use common::disk::stored::Format;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Fails unless `T` reads every field of the fixture `name`.
pub fn check_opens_whole<T: DeserializeOwned + Serialize>(format: Format, name: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(name);
    let mut read = serde_json::to_value(format.read::<T>(&path).unwrap()).unwrap();
    read["format"] = 1.into();
    assert_eq!(
        read,
        serde_json::from_slice::<serde_json::Value>(&fs_err::read(path).unwrap()).unwrap()
    );
}
