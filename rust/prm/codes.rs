// SPDX-License-Identifier: GPL-2.0

//! Sets of numbers with names, declared with `codes!`.

/// Declares a number with named values. Unlike an enum, it can hold whatever a card sends.
macro_rules! codes {
    (
        $(#[$meta:meta])*
        pub struct $name:ident($type:ty) {$(
            $(#[$code_meta:meta])*
            $code:ident = $value:literal
        ),* $(,)?}
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub $type);

        impl $name {
            $(
                $(#[$code_meta])*
                pub const $code: Self = Self($value);
            )*

            /// Every named value.
            pub const ALL: &'static [Self] = &[$(Self::$code,)*];

            /// The value's name, if it has one.
            pub const fn name(self) -> Option<&'static str> {
                match self {
                    $(Self::$code => Some(stringify!($code)),)*
                    _ => None,
                }
            }
        }

        impl core::fmt::Display for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                match self.name() {
                    Some(name) => f.write_str(name),
                    None => write!(f, "{:#x}", self.0),
                }
            }
        }

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                core::fmt::Display::fmt(self, f)
            }
        }

        impl $crate::layout::Value for $name {
            const ZERO: Self = Self(0);
            const BITS: usize = <$type>::BITS as usize;

            #[inline(always)]
            fn read(bytes: &[u8], place: $crate::layout::Place) -> Self {
                Self($crate::layout::Value::read(bytes, place))
            }

            #[inline(always)]
            fn write(&self, bytes: &mut [u8], place: $crate::layout::Place) {
                $crate::layout::Value::write(&self.0, bytes, place);
            }

            #[inline(always)]
            fn fits(&self, place: $crate::layout::Place) -> bool {
                $crate::layout::Value::fits(&self.0, place)
            }
        }
    };
}
pub(crate) use codes;
