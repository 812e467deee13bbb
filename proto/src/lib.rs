//! The gRPC clients and servers that Relight uses, generated from the files in `proto/`.
//!
//! Packages, names and field numbers are upstream's. Calls and fields that we do not use are left
//! out: protobuf skips an unknown field, and tonic answers an unknown call with `UNIMPLEMENTED`.

#![allow(unused_qualifications, reason = "generated code")]

/// containerd's own API. The modules are nested as its packages are, which the generated code relies on.
pub mod containerd {
    pub mod types {
        tonic::include_proto!("containerd.types");
    }

    pub mod services {
        pub mod containers {
            pub mod v1 {
                tonic::include_proto!("containerd.services.containers.v1");
            }
        }
        pub mod content {
            pub mod v1 {
                tonic::include_proto!("containerd.services.content.v1");
            }
        }
        pub mod diff {
            pub mod v1 {
                tonic::include_proto!("containerd.services.diff.v1");
            }
        }
        pub mod events {
            pub mod v1 {
                tonic::include_proto!("containerd.services.events.v1");
            }
        }
        pub mod images {
            pub mod v1 {
                tonic::include_proto!("containerd.services.images.v1");
            }
        }
        pub mod introspection {
            pub mod v1 {
                tonic::include_proto!("containerd.services.introspection.v1");
            }
        }
        pub mod leases {
            pub mod v1 {
                tonic::include_proto!("containerd.services.leases.v1");
            }
        }
        pub mod namespaces {
            pub mod v1 {
                tonic::include_proto!("containerd.services.namespaces.v1");
            }
        }
        pub mod snapshots {
            pub mod v1 {
                tonic::include_proto!("containerd.services.snapshots.v1");
            }
        }
    }
}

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

/// The kubelet's pod resources interface, v1.
pub mod pod_resources {
    tonic::include_proto!("v1");
}

/// The kubelet's plugin registration interface.
pub mod registration {
    tonic::include_proto!("pluginregistration");
}
