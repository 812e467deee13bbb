//! A helper that tests run on the node or in a pod, for jobs that no standard tool does: start a
//! KVM guest, ask the kubelet about devices, and break a process's connections.
#![allow(clippy::indexing_slicing, clippy::print_stdout, reason = "this is no daemon")]

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use common::grpc;
use common::kubelet::Kubelet;
use proto::pod_resources::AllocatableResourcesRequest;
use proto::pod_resources::pod_resources_lister_client::PodResourcesListerClient;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["guest"] => guest(),
        ["allocatable", resource] => allocatable(resource).map(|count| println!("{count}")),
        ["await-allocatable", resource] => await_allocatable(resource),
        ["sever", pid, socket] => sever(pid.parse()?, socket),
        _ => bail!(
            "usage: lab-probe guest | allocatable RESOURCE | await-allocatable RESOURCE | sever PID SOCKET-NAME"
        ),
    }
}

/// Creates a VM and, on x86-64, runs a tiny guest in it. It prints each stage that succeeds.
fn guest() -> Result<()> {
    let vm = kvm_ioctls::Kvm::new().context("cannot open /dev/kvm")?.create_vm()?;
    println!("created a VM");
    #[cfg(target_arch = "x86_64")]
    println!("the guest computed {}", add_in_guest(&vm)?);
    drop(vm);
    Ok(())
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code, reason = "KVM takes the guest's memory by its address")]
fn add_in_guest(vm: &kvm_ioctls::VmFd) -> Result<u8> {
    /// mov al, 20; add al, 22; out 0x10, al; hlt
    const CODE: [u8; 7] = [0xb0, 20, 0x04, 22, 0xe6, 0x10, 0xf4];
    #[repr(C, align(4096))]
    struct Page([u8; 4096]);

    let page = Box::leak(Box::new(Page([0; 4096])));
    page.0[..CODE.len()].copy_from_slice(&CODE);
    let userspace_addr = page.0.as_mut_ptr().expose_provenance().try_into()?;
    let memory = kvm_bindings::kvm_userspace_memory_region {
        memory_size: 4096,
        userspace_addr,
        ..Default::default()
    };
    // SAFETY: the page is never freed, and nothing else uses it.
    unsafe { vm.set_user_memory_region(memory) }?;

    let mut cpu = vm.create_vcpu(0)?;
    let mut segments = cpu.get_sregs()?;
    (segments.cs.base, segments.cs.selector) = (0, 0);
    cpu.set_sregs(&segments)?;
    cpu.set_regs(&kvm_bindings::kvm_regs { rflags: 2, ..Default::default() })?;
    match cpu.run()? {
        kvm_ioctls::VcpuExit::IoOut(0x10, &[sum]) => Ok(sum),
        other => bail!("the guest stopped with {other:?}"),
    }
}

/// Asks the kubelet how many devices of `resource` are allocatable.
fn allocatable(resource: &str) -> Result<usize> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut kubelet = PodResourcesListerClient::new(grpc::channel(
            &Kubelet::at("/var/lib/kubelet").pod_resources_socket(),
        ));
        let answer = grpc::within(
            Duration::from_secs(5),
            kubelet.get_allocatable_resources(AllocatableResourcesRequest {}),
        )
        .await?;
        Ok(answer
            .devices
            .iter()
            .filter(|group| group.resource_name == resource)
            .map(|group| group.device_ids.len())
            .sum())
    })
}

/// Waits until `resource` is allocatable, and prints the time.
fn await_allocatable(resource: &str) -> Result<()> {
    // The kubelet allows 100 calls a second.
    while !allocatable(resource).is_ok_and(|count| count > 0) {
        std::thread::sleep(Duration::from_millis(20));
    }
    println!("{}", SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs_f64());
    Ok(())
}

/// Shuts down the connections that a process has accepted on its socket `name`. The processes at
/// both ends keep running.
fn sever(pid: i32, name: &str) -> Result<()> {
    let process =
        pidfd_open(Pid::from_raw(pid).context("that is no process")?, PidfdFlags::empty())?;
    let mut severed = 0;
    for entry in fs_err::read_dir(format!("/proc/{pid}/fd"))? {
        let Ok(fd) = pidfd_getfd(
            &process,
            entry?.file_name().to_string_lossy().parse()?,
            PidfdGetfdFlags::empty(),
        ) else {
            continue;
        };
        let stream = UnixStream::from(fd);
        let is_named = stream
            .local_addr()
            .is_ok_and(|address| address.as_pathname().is_some_and(|path| path.ends_with(name)));
        if is_named && stream.peer_addr().is_ok() {
            stream.shutdown(Shutdown::Both)?;
            severed += 1;
        }
    }
    ensure!(severed > 0, "it has no connection on {name}");
    Ok(())
}
