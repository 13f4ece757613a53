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

impl Kind {
    const fn operations(self) -> *const bindings::kernel_param_ops {
        match self {
            Self::int => &raw const bindings::param_ops_int,
            Self::bint => &raw const bindings::param_ops_bint,
        }
    }
}

/// A parameter's value.
#[repr(transparent)]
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
        entry(
            name,
            kind.operations(),
            self.0.as_ptr().cast(),
            perm,
            module,
        )
    }
}

/// Tells the kernel where the values of an array are. Users give them with commas between.
#[doc(hidden)]
pub struct Array(bindings::kparam_array);

// SAFETY: Nothing writes to it, and it points only to statics.
unsafe impl Sync for Array {}

impl Array {
    pub const fn new(values: &'static [Param], kind: Kind) -> Self {
        Self(bindings::kparam_array {
            max: values.len() as c_uint,
            elemsize: size_of::<Param>() as c_uint,
            num: core::ptr::null_mut(),
            ops: kind.operations(),
            elem: values.as_ptr().cast_mut().cast(),
        })
    }

    pub const fn entry(
        &'static self,
        name: &'static str,
        perm: u16,
        module: &ThisModule,
    ) -> KernelParam {
        let array = (&raw const self.0).cast_mut().cast();
        entry(
            name,
            &raw const bindings::param_array_ops,
            array,
            perm,
            module,
        )
    }
}

const fn entry(
    name: &'static str,
    ops: *const bindings::kernel_param_ops,
    arg: *mut c_void,
    perm: u16,
    module: &ThisModule,
) -> KernelParam {
    assert!(name.as_bytes()[name.len() - 1] == 0);
    KernelParam::new(kernel::bindings::kernel_param {
        name: name.as_ptr(),
        mod_: module.as_ptr(),
        ops,
        perm,
        level: -1,
        flags: 0,
        __bindgen_anon_1: kernel::bindings::kernel_param__bindgen_ty_1 { arg },
    })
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

        $crate::announce_param!($name, stringify!($kind), $doc, $static.entry(
            concat!($name, "\0"),
            $crate::param::Kind::$kind,
            $perm,
            ::kernel::module::this_module::<$module>(),
        ));
    )*};
}

/// The same for one array, as `STATIC("name": [KIND; LENGTH] = DEFAULT, PERMISSIONS)`.
#[macro_export]
macro_rules! module_param_array {
    ($module:ty;
        #[doc = $doc:literal]
        $static:ident($name:literal: [$kind:ident; $len:expr] = $default:expr, $perm:literal);
    ) => {
        #[doc = $doc]
        static $static: [$crate::param::Param; $len] =
            [const { $crate::param::Param::new($default) }; $len];

        $crate::announce_param!($name, concat!("array of ", stringify!($kind)), $doc, {
            static ARRAY: $crate::param::Array =
                $crate::param::Array::new(&$static, $crate::param::Kind::$kind);
            ARRAY.entry(
                concat!($name, "\0"),
                $perm,
                ::kernel::module::this_module::<$module>(),
            )
        });
    };
}

/// Puts a parameter in the sections that the kernel and `modinfo` read.
#[doc(hidden)]
#[macro_export]
macro_rules! announce_param {
    ($name:literal, $type:expr, $doc:literal, $entry:expr) => {
        const _: () = {
            #[link_section = "__param"]
            #[used(compiler)]
            static ENTRY: ::kernel::module_param::KernelParam = $entry;

            const TEXT: &str = concat!(
                "parmtype=",
                $name,
                ":",
                $type,
                "\0parm=",
                $name,
                ":",
                $doc,
                "\0"
            );
            #[link_section = ".modinfo"]
            #[used(compiler)]
            static INFO: [u8; TEXT.len()] = $crate::param::modinfo(TEXT);
        };
    };
}
