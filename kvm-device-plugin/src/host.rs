//! What the CPU and the kernel say about virtualisation.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use crate::device::Kind;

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
    /// The CPU is no x86, and there KVM is built into the kernel.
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

    /// With the way out.
    pub fn why_absent(&self, kind: Kind) -> String {
        match (kind, self.cause()) {
            _ if self.has_driver(kind) => {
                "the kernel has the device, and its node has gone; reload the module, or reboot"
                    .into()
            }
            (Kind::Kvm, Cause::Module(module)) => format!(
                "the module is not loaded; run `modprobe {module}`, and if that is refused, turn virtualisation on in the firmware"
            ),
            (Kind::Kvm, Cause::Nested) => {
                "this is a VM with nested virtualisation off; turn it on in the hypervisor".into()
            }
            (Kind::Kvm, Cause::Firmware) => {
                "virtualisation is off in the firmware; turn on VT-x or SVM there".into()
            }
            (Kind::Kvm, Cause::Cpu) => "the CPU has no support for virtualisation".into(),
            (Kind::Kvm, Cause::Unknown) => {
                "the kernel has no KVM, or was not started in hypervisor mode; its log says which"
                    .into()
            }
            _ => format!(
                "the module is not loaded; run `modprobe {}`",
                kind.name().replace('-', "_")
            ),
        }
    }

    /// A warning if a guest can read the host's memory through L1TF.
    pub fn l1tf(&self) -> Option<String> {
        let state =
            std::fs::read_to_string(self.root.join("sys/devices/system/cpu/vulnerabilities/l1tf"))
                .ok()?;
        state.to_lowercase().contains("vulnerable").then(|| {
            format!("a guest can read this host's memory through L1TF ({}); if VM pods are not trusted, boot with l1tf=full", state.trim())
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
