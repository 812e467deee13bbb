//! The modules of this crate form layers, in the order in which `lib.rs` lists them.

use std::path::Path;

fn code_in(path: &Path) -> std::io::Result<String> {
    if path.is_dir() {
        return std::fs::read_dir(path)?.map(|entry| code_in(&entry?.path())).collect();
    }
    let text = std::fs::read_to_string(path)?;
    Ok(text.lines().filter(|line| !line.trim_start().starts_with("//")).collect())
}

#[test]
fn no_module_uses_one_that_is_listed_after_it() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let lib = std::fs::read_to_string(source.join("lib.rs")).unwrap();
    let listed = lib.lines().filter_map(|line| line.strip_prefix("//! - ")?.split('`').nth(1));
    let layers: Vec<_> = listed.collect();
    assert!(layers.len() > 10, "{layers:?}");

    for (index, layer) in layers.iter().enumerate() {
        let folder = source.join(layer);
        let path = if folder.is_dir() { folder } else { folder.with_extension("rs") };
        for rest in code_in(&path).unwrap().split("crate::").skip(1) {
            let used = match rest.strip_prefix('{') {
                Some(group) => group.split('}').next().unwrap().split(',').collect(),
                None => vec![rest],
            };
            for later in &layers[index + 1..] {
                let is_used = used.iter().any(|path| path.trim_start().starts_with(later));
                assert!(!is_used, "{layer} uses {later}");
            }
        }
    }
}
