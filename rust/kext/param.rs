// SPDX-License-Identifier: GPL-2.0

//! Module parameters that show in sysfs and can be written there.
//!
//! Those of `module!` can do neither.

use crate::bindings;
use kernel::{
    module_param::KernelParam,
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};

/// How a parameter's text is parsed.
#[derive(Clone, Copy)]
#[allow(non_camel_case_types)]
pub enum Kind {
    /// A number.
    int,
    /// `1`, `0`, `Y` or `N`.
    bint,
}

/// A parameter's value.
pub struct Param(Atomic<c_int>);

impl Param {
    #[doc(hidden)]
    pub const fn new(default: c_int) -> Self {
        Self(Atomic::new(default))
    }

    /// The value now.
    pub fn get(&self) -> c_int {
        self.0.load(Relaxed)
    }

    #[doc(hidden)]
    pub const fn entry(
        &'static self,
        name: &'static str,
        kind: Kind,
        perm: u16,
        module: &ThisModule,
    ) -> KernelParam {
        assert!(name.as_bytes()[name.len() - 1] == 0);
        KernelParam::new(kernel::bindings::kernel_param {
            name: name.as_ptr(),
            mod_: module.as_ptr(),
            ops: match kind {
                Kind::int => &raw const bindings::param_ops_int,
                Kind::bint => &raw const bindings::param_ops_bint,
            },
            perm,
            level: -1,
            flags: 0,
            __bindgen_anon_1: kernel::bindings::kernel_param__bindgen_ty_1 {
                arg: self.0.as_ptr().cast(),
            },
        })
    }
}

#[doc(hidden)]
pub const fn modinfo<const N: usize>(text: &str) -> [u8; N] {
    let mut bytes = [0; N];
    let mut i = 0;
    while i < N {
        bytes[i] = text.as_bytes()[i];
        i += 1;
    }
    bytes
}

/// Declares parameters of `module` as `STATIC("name": KIND = DEFAULT, PERMISSIONS)`. The one line
/// of documentation on each is what `modinfo` shows.
#[macro_export]
macro_rules! module_params {
    ($module:ty; $(
        #[doc = $doc:literal]
        $vis:vis $static:ident($name:literal: $kind:ident = $default:expr, $perm:literal);
    )*) => {$(
        #[doc = $doc]
        $vis static $static: $crate::param::Param = $crate::param::Param::new($default);

        const _: () = {
            #[link_section = "__param"]
            #[used(compiler)]
            static ENTRY: ::kernel::module_param::KernelParam = $static.entry(
                concat!($name, "\0"),
                $crate::param::Kind::$kind,
                $perm,
                ::kernel::module::this_module::<$module>(),
            );

            const TEXT: &str = concat!(
                "parmtype=", $name, ":", stringify!($kind), "\0parm=", $name, ":", $doc, "\0"
            );
            #[link_section = ".modinfo"]
            #[used(compiler)]
            static INFO: [u8; TEXT.len()] = $crate::param::modinfo(TEXT);
        };
    )*};
}
