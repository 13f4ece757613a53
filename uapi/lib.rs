// SPDX-License-Identifier: GPL-2.0

//! The driver-specific part of the user ABI, as rdma-core's providers speak it.
//!
//! Each structure is checked against the kernel's `*-abi.h` at compile time.

pub mod mlx4;
pub mod mlx5;
pub mod mthca;

/// Declares structures that mirror C ones, and asserts that every size and offset agrees. One
/// with `<` in place of `=` has only the first members.
macro_rules! abi {
    ($(
        $(#[$meta:meta])*
        pub struct $name:ident $(= $c:ident)? $(< $longer:ident)? {
            $($(#[$field_meta:meta])* $field:ident: $type:ty,)*
        }
    )*) => {$(
        $(#[$meta])*
        #[repr(C)]
        #[derive(Clone, Copy, Default)]
        #[derive(zerocopy_derive::FromBytes, zerocopy_derive::Immutable, zerocopy_derive::IntoBytes)]
        pub struct $name {$($(#[$field_meta])* pub $field: $type,)*}

        $crate::abi!(@check $name [$(== $c)? $(<= $longer)?] $($field)*);
    )*};
    (@check $name:ident [] $($field:ident)*) => {};
    (@check $name:ident [$relation:tt $c:ident] $($field:ident)*) => {
        const _: () = {
            use core::mem::{offset_of, size_of};

            assert!(size_of::<$name>() $relation size_of::<rdma_bindings::$c>());
            $(assert!(offset_of!($name, $field) == offset_of!(rdma_bindings::$c, $field));)*
        };
    };
}
use abi;

abi! {
    /// The reply to creating a protection domain, a completion queue or a shared receive queue.
    pub struct NumberResp {
        /// The object's number on the card.
        number: u32,
        /// Zero.
        reserved: u32,
    }
}

macro_rules! number_replies {
    ($($c:ident.$field:ident),*) => {$(
        const _: () = {
            assert!(core::mem::size_of::<rdma_bindings::$c>() == core::mem::size_of::<NumberResp>());
            assert!(core::mem::offset_of!(rdma_bindings::$c, $field) == 0);
        };
    )*};
}
number_replies!(
    mthca_alloc_pd_resp.pdn,
    mthca_create_cq_resp.cqn,
    mthca_create_srq_resp.srqn,
    mlx4_ib_alloc_pd_resp.pdn,
    mlx4_ib_create_cq_resp.cqn,
    mlx4_ib_create_srq_resp.srqn,
    mlx5_ib_create_cq_resp.cqn,
    mlx5_ib_create_srq_resp.srqn
);
