//! The `etcd-recovery` executable. Its code is in the library of the same name.

fn main() -> std::process::ExitCode {
    common::program::main::<etcd_recovery::Cli>()
}
