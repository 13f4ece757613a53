// SPDX-License-Identifier: GPL-2.0

//! Macros that mirror the core's plain data.

/// Declares a set of flags whose values are constants of the core.
macro_rules! flags {
    (
        $(#[$meta:meta])*
        pub struct $name:ident($type:ty) {
            $($(#[$flag_meta:meta])* $flag:ident = $value:ident,)*
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default, PartialEq, Eq)]
        pub struct $name(pub(crate) $type);

        impl $name {
            /// No flag.
            pub const NONE: Self = Self(0);
            $($(#[$flag_meta])* pub const $flag: Self = Self($crate::bindings::$value as $type);)*

            /// Whether any of `flags` is set.
            pub const fn has(self, flags: Self) -> bool {
                self.0 & flags.0 != 0
            }

            /// Whether no flag is set but those in `flags`.
            pub const fn within(self, flags: Self) -> bool {
                self.0 & !flags.0 == 0
            }

            /// These flags if `condition` holds, and none otherwise.
            pub const fn when(self, condition: bool) -> Self {
                if condition { self } else { Self::NONE }
            }
        }

        impl core::ops::BitOr for $name {
            type Output = Self;

            fn bitor(self, other: Self) -> Self {
                Self(self.0 | other.0)
            }
        }

        impl From<$name> for $type {
            fn from(flags: $name) -> Self {
                flags.0
            }
        }
    };
}
pub(crate) use flags;

/// Declares an enumeration whose values are constants of the core.
macro_rules! enumeration {
    (
        $(#[$meta:meta])*
        pub enum $name:ident {
            $($(#[$variant_meta:meta])* $variant:ident = $value:ident,)*
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, PartialEq, Eq)]
        #[repr(u32)]
        pub enum $name {$($(#[$variant_meta])* $variant = $crate::bindings::$value,)*}

        impl TryFrom<u32> for $name {
            type Error = kernel::error::Error;

            fn try_from(raw: u32) -> kernel::error::Result<Self> {
                match raw {
                    $($crate::bindings::$value => Ok(Self::$variant),)*
                    _ => Err(kernel::error::code::EINVAL),
                }
            }
        }

        impl From<$name> for u32 {
            fn from(value: $name) -> u32 {
                value as u32
            }
        }
    };
}
pub(crate) use enumeration;

/// Declares a structure that starts zeroed, and whose members are stored in those of the same name
/// in a structure of the core.
macro_rules! mirror {
    (
        $(#[$meta:meta])*
        pub struct $name:ident => $c:ident {
            $($(#[$field_meta:meta])* $field:ident: $type:ty,)*
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default)]
        pub struct $name {$($(#[$field_meta])* pub $field: $type,)*}

        impl $name {
            pub(crate) fn store(&self, raw: &mut $crate::bindings::$c) {
                $(raw.$field = self.$field.into();)*
            }
        }
    };
}
pub(crate) use mirror;

/// A table with some operations set, and the sizes of some objects.
macro_rules! ops {
    ($($op:ident: $callback:expr,)* $(; $($size:ident: $object:ty,)*)?) => {
        &const {
            $crate::bindings::ib_device_ops {
                $($op: Some($callback),)*
                $($($size: <$object>::SIZE,)*)?
                // SAFETY: The table holds numbers, raw pointers and optional functions.
                ..unsafe { core::mem::zeroed() }
            }
        }
    };
}
pub(crate) use ops;
