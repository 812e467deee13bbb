//! Tests of how flags, variables and the two settings files combine.

use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use super::*;

#[derive(Debug, Parser)]
#[command(name = "demo")]
struct Cli {
    #[arg(long, global = true, default_value_t = 1)]
    slots: u32,
    #[arg(long, value_delimiter = ',')]
    device: Vec<String>,
    #[arg(long, default_value_t = 1)]
    grace: u32,
    #[arg(long, value_name = "PATH")]
    pool: Option<PathBuf>,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Debug, PartialEq, Subcommand)]
enum Verb {
    Run {
        #[arg(long)]
        dry_run: bool,
    },
}

/// A settings folder, and the copy that the daemon keeps from one start to the next.
struct Node {
    folder: tempfile::TempDir,
    last_good: Files,
    rejected: Files,
    private: &'static [&'static str],
}

impl Node {
    fn new() -> Self {
        Self {
            folder: tempfile::tempdir().unwrap(),
            last_good: Files::new(),
            rejected: Files::new(),
            private: &[],
        }
    }

    fn with(&mut self, shared: &str, own: &str) -> &mut Self {
        std::fs::write(self.folder.path().join("relight.env"), shared).unwrap();
        std::fs::write(self.folder.path().join("demo.env"), own).unwrap();
        self
    }

    fn parse(&mut self, line: &str) -> Result<(Cli, Values), clap::Error> {
        let mut sources = Source::read_both(self.folder.path(), "demo");
        sources.iter_mut().for_each(|source| source.reject_if_among(&self.rejected, "too many"));
        let arguments = line.split(' ').map(OsString::from);
        let (matches, values) = load(
            with_variables(Cli::command()),
            &sources,
            &self.last_good,
            self.private,
            arguments,
        )?;
        self.last_good = values.last_good.clone();
        Ok((Cli::from_arg_matches(&matches)?, values))
    }

    /// The flags, and the mistakes on one line.
    fn start(&mut self) -> (Cli, String) {
        let (cli, values) = self.parse("demo run").unwrap();
        (cli, values.mistakes.join("\n"))
    }
}

#[test]
fn a_flag_beats_the_own_file_which_beats_the_shared_one() {
    let slots = |shared, own, line| Node::new().with(shared, own).parse(line).unwrap().0.slots;
    assert_eq!(slots("", "", "demo run"), 1);
    assert_eq!(slots("RELIGHT_SLOTS=2", "", "demo run"), 2);
    assert_eq!(slots("RELIGHT_SLOTS=2", "RELIGHT_SLOTS=3", "demo run"), 3);
    assert_eq!(slots("RELIGHT_SLOTS=2", "RELIGHT_SLOTS=3", "demo run --slots 4"), 4);
    assert_eq!(slots("RELIGHT_SLOTS=2", "RELIGHT_SLOTS=3", "demo --slots 4 run"), 4);
    assert_eq!(slots("RELIGHT_SLOTS=2", "RELIGHT_SLOTS=", "demo run"), 1);
}

#[test]
fn a_repeated_key_adds_to_a_list_and_replaces_anything_else() {
    let own = "RELIGHT_DEVICE=a,b\nRELIGHT_SLOTS=2\nRELIGHT_DEVICE=c\nRELIGHT_SLOTS=3";
    let (cli, _) = Node::new().with("RELIGHT_DEVICE=shared", own).start();
    assert_eq!((cli.device.join(" "), cli.slots), ("a b c".into(), 3));
}

#[test]
fn a_file_can_set_a_verbs_switch() {
    let (cli, _) = Node::new().with("", "RELIGHT_DRY_RUN=true").start();
    assert_eq!(cli.verb, Verb::Run { dry_run: true });
}

#[test]
fn a_private_variable_is_taken_from_the_own_file_alone() {
    let slots = |shared, own| {
        Node { private: &["RELIGHT_SLOTS"], ..Node::new() }.with(shared, own).start().0.slots
    };
    assert_eq!(slots("RELIGHT_SLOTS=2", ""), 1);
    assert_eq!(slots("", "RELIGHT_SLOTS=3"), 3);
}

#[test]
fn a_key_that_differs_between_daemons_is_refused_in_the_shared_file() {
    let (cli, mistakes) = Node::new().with("RELIGHT_GRACE=5", "").start();
    assert!(mistakes.contains("relight.env:1: RELIGHT_GRACE cannot be shared"), "{mistakes}");
    assert_eq!(cli.grace, 1);
    let (cli, mistakes) = Node::new().with("", "RELIGHT_GRACE=5").start();
    assert_eq!((cli.grace, mistakes.as_str()), (5, ""));
}

#[test]
fn an_unknown_key_warns_in_the_shared_file_and_is_a_mistake_in_the_own() {
    let (_, Values { warnings, mistakes, .. }) =
        Node::new().with("RELIGHT_NODE_NAME=a\nRELIGHT_NEW=1", "").parse("demo run").unwrap();
    assert_eq!((warnings.len(), mistakes.len()), (1, 0));
    assert!(warnings[0].contains("relight.env:2: ignoring RELIGHT_NEW"), "{warnings:?}");
    let (_, mistakes) = Node::new().with("", "\nRELIGHT_NEW=1").start();
    assert!(mistakes.contains("demo.env:2: RELIGHT_NEW is not a setting"), "{mistakes}");
}

#[test]
fn a_message_does_not_quote_what_may_be_a_secret() {
    let stray = "hunter2==\nRELIGHT_GRACE=http://me:hunter2@api";
    let (_, values) = Node::new().with("hunter2==", stray).parse("demo run").unwrap();
    let said = [values.warnings, values.mistakes].concat();
    assert!(said.len() == 3 && !said.concat().contains("hunter2"), "{said:?}");
}

#[test]
fn with_no_earlier_copy_the_valid_lines_count_and_each_bad_one_is_named() {
    let mut node = Node::new();
    let own = "RELIGHT_GRACE=many\nRELIGHT_SLOTS=2\nRELIGHT_DRY_RUN=perhaps";
    let (cli, mistakes) = node.with("", own).start();
    assert_eq!((cli.grace, cli.slots), (1, 2));
    for place in ["demo.env:1: RELIGHT_GRACE: invalid", "demo.env:3: RELIGHT_DRY_RUN: invalid"] {
        assert!(mistakes.contains(place), "{mistakes}");
    }
    assert!(node.last_good.values().all(|text| text != own));
}

#[test]
fn a_damaged_file_gives_way_to_its_last_good_copy_at_every_start() {
    let too_long = "#".repeat(65 << 10);
    for damaged in ["RELIGHT_SLOTS=3\nRELIGHT_GRACE=x", "", "\0\0\0\0", &too_long] {
        let mut node = Node::new();
        node.with("RELIGHT_DEVICE=a", "RELIGHT_SLOTS=2").start();
        node.with("RELIGHT_DEVICE=b", damaged);
        for _ in 0..2 {
            let (cli, mistakes) = node.start();
            assert_eq!((cli.slots, cli.device.concat().as_str()), (2, "b"));
            assert!(mistakes.contains("demo.env"), "{mistakes}");
        }
    }
}

#[test]
fn a_file_that_was_removed_or_always_empty_gives_the_defaults() {
    let mut node = Node::new();
    node.with("", "RELIGHT_SLOTS=2").start();
    std::fs::remove_file(node.folder.path().join("demo.env")).unwrap();
    let (cli, mistakes) = node.start();
    assert_eq!((cli.slots, mistakes.as_str()), (1, ""));
}

#[test]
fn help_is_shown_despite_a_broken_file() {
    let error = Node::new().with("", "nonsense").parse("demo --help").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DisplayHelp);
}

#[test]
fn a_path_in_a_file_must_be_absolute() {
    for value in ["data", "“/data”", "~/data"] {
        let (cli, mistakes) = Node::new().with("", &format!("RELIGHT_POOL={value}")).start();
        assert!(cli.pool.is_none() && mistakes.contains("must start with /"), "{mistakes}");
    }
    assert_eq!(Node::new().with("", "RELIGHT_POOL='/a b'").start().0.pool, Some("/a b".into()));
}

#[test]
fn a_file_that_the_daemon_could_not_run_on_gives_way_until_it_is_edited() {
    let mut node = Node::new();
    node.with("", "RELIGHT_SLOTS=2").start();
    let own = node.folder.path().join("demo.env").display().to_string();
    node.rejected = [(own, "RELIGHT_SLOTS=9".into())].into();
    let (cli, mistakes) = node.with("", "RELIGHT_SLOTS=9").start();
    assert!(cli.slots == 2 && mistakes.ends_with("demo.env: too many"), "{mistakes}");
    let (cli, mistakes) = node.with("", "RELIGHT_SLOTS=3").start();
    assert_eq!((cli.slots, mistakes.as_str()), (3, ""));
}
