//! The gRPC clients and servers that Relight uses, generated from the files in `proto/`.
//!
//! Packages, names and field numbers are upstream's. Calls and fields that we do not use are left
//! out: protobuf skips an unknown field, and tonic answers an unknown call with `UNIMPLEMENTED`.

#![allow(unused_qualifications, reason = "generated code")]

// The module `containerd`, which is containerd's own API.
tonic::include_proto!("containerd-modules");

/// The Container Runtime Interface, v1.
pub mod cri {
    tonic::include_proto!("runtime.v1");
}

/// The Container Storage Interface, v1.
pub mod csi {
    tonic::include_proto!("csi.v1");
}

/// The Container Storage Interface, 0.3.
pub mod csi_v0 {
    tonic::include_proto!("csi.v0");
}

/// The kubelet's device plugin interface, v1beta1.
pub mod device_plugin {
    tonic::include_proto!("v1beta1");
}

/// etcd's API, and the records in its files.
pub mod etcd {
    tonic::include_proto!("etcdserverpb");
}

/// The kubelet's pod resources interface, v1.
pub mod pod_resources {
    tonic::include_proto!("v1");
}

/// The kubelet's plugin registration interface.
pub mod registration {
    tonic::include_proto!("pluginregistration");
}
