//! Finds out from the CPU and the kernel why a device is missing.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use common::problem::Problem;

use crate::code::Code;
use crate::device_kind::Kind;

#[derive(Clone, Debug)]
pub struct Host {
    root: PathBuf,
}

/// Why there is no KVM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Cause {
    Module(&'static str),
    Nested,
    Firmware,
    Cpu,
    /// The CPU is not an x86. There KVM is built into the kernel, so no module is missing.
    Unknown,
}

impl Host {
    pub fn at(root: &Path) -> Self {
        Self { root: root.into() }
    }

    pub fn has_driver(&self, kind: Kind) -> bool {
        self.root.join("sys/class/misc").join(kind.name()).exists()
    }

    /// Whether KVM lacks only its module, which udev loads a moment into each boot.
    pub fn kvm_may_be_loading(&self) -> bool {
        matches!(self.cause(), Cause::Module(_))
    }

    /// `problem` makes the result from a code, the cause and the remedy.
    pub fn why_absent(&self, kind: Kind, problem: impl Fn(Code, &str, &str) -> Problem) -> Problem {
        let unavailable = |why, remedy| problem(Code::VirtualizationUnavailable, why, remedy);
        let not_loaded = |module: &str, remedy| {
            problem(Code::KernelModuleNotLoaded, "its module is not loaded", remedy)
                .with_command(format!("modprobe {module}"))
        };
        if self.has_driver(kind) {
            let why = "the kernel has the device, but its node has gone";
            return problem(Code::DeviceUnusable, why, "Reload the module, or reboot.");
        }
        match self.cause() {
            _ if kind != Kind::Kvm => not_loaded(&kind.name().replace('-', "_"), "Load it."),
            Cause::Module(module) => not_loaded(
                module,
                "Load it. If that is refused, turn on virtualisation in the firmware.",
            ),
            Cause::Nested => unavailable(
                "this is a VM with nested virtualisation off",
                "Turn it on in the hypervisor.",
            ),
            Cause::Firmware => {
                unavailable("virtualisation is off in the firmware", "Turn on VT-x or SVM there.")
            }
            Cause::Cpu => unavailable(
                "the CPU has no support for virtualisation",
                "Disable kvm-device-plugin on this node.",
            ),
            Cause::Unknown => unavailable(
                "the kernel has no KVM, or was not started in hypervisor mode",
                "Read the kernel's log, which says which.",
            ),
        }
    }

    /// A warning if a guest can read the host's memory through L1TF.
    pub fn l1tf(&self) -> Option<Problem> {
        let path = self.root.join("sys/devices/system/cpu/vulnerabilities/l1tf");
        let state = std::fs::read_to_string(path).ok()?;
        state.to_lowercase().contains("vulnerable").then(|| {
            let message =
                format!("A guest can read this host's memory through L1TF ({}).", state.trim());
            let remedy = "If VM pods are not trusted, boot with l1tf=full.";
            Problem::warning(Code::HostVulnerableToL1tf, "cpu", message, remedy)
        })
    }

    fn cause(&self) -> Cause {
        // The first CPU's flags will do, and reading them all takes long on a large machine.
        let cpuinfo = std::fs::File::open(self.root.join("proc/cpuinfo")).map(BufReader::new);
        let mut lines =
            cpuinfo.into_iter().flat_map(|file| file.lines().map_while(Result::ok).take(100));
        diagnose(lines.find(|line| line.starts_with("flags")).as_deref(), cpu_can_virtualise())
    }
}

/// The kernel drops the CPU's flag when the firmware has turned the feature off, and CPUID does not.
fn diagnose(flags: Option<&str>, in_cpuid: bool) -> Cause {
    let Some(flags) = flags else { return Cause::Unknown };
    let has = |wanted| flags.split_whitespace().any(|flag| flag == wanted);
    if has("vmx") {
        Cause::Module("kvm_intel")
    } else if has("svm") {
        Cause::Module("kvm_amd")
    } else if has("hypervisor") {
        Cause::Nested
    } else if in_cpuid {
        Cause::Firmware
    } else {
        Cause::Cpu
    }
}

#[cfg(target_arch = "x86_64")]
fn cpu_can_virtualise() -> bool {
    use std::arch::x86_64::__cpuid;
    let (vmx, svm) = (__cpuid(1).ecx & 1 << 5, __cpuid(0x8000_0001).ecx & 1 << 2);
    vmx | svm != 0
}

#[cfg(not(target_arch = "x86_64"))]
fn cpu_can_virtualise() -> bool {
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cause_is_told_from_the_others() {
        assert_eq!(diagnose(Some("flags : fpu vmx hypervisor"), true), Cause::Module("kvm_intel"));
        assert_eq!(diagnose(Some("flags : fpu svm"), true), Cause::Module("kvm_amd"));
        assert_eq!(diagnose(Some("flags : fpu hypervisor"), false), Cause::Nested);
        assert_eq!(diagnose(Some("flags : fpu svm_lock"), true), Cause::Firmware);
        assert_eq!(diagnose(Some("flags : fpu"), false), Cause::Cpu);
        assert_eq!(diagnose(None, false), Cause::Unknown);
    }

    #[test]
    fn l1tf_is_a_warning_only_where_the_kernel_says_vulnerable() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("sys/devices/system/cpu/vulnerabilities");
        std::fs::create_dir_all(&folder).unwrap();
        for (state, warns) in [
            ("Not affected", false),
            ("Mitigation: PTE Inversion; VMX: cache flushes, SMT disabled", false),
            ("Mitigation: PTE Inversion; VMX: conditional cache flushes, SMT vulnerable", true),
            ("Vulnerable", true),
        ] {
            std::fs::write(folder.join("l1tf"), state).unwrap();
            assert_eq!(Host::at(root.path()).l1tf().is_some(), warns, "{state}");
        }
    }
}
