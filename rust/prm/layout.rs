// SPDX-License-Identifier: GPL-2.0

//! Big-endian structures, declared field by field with [`layout!`](crate::layout!).

use core::fmt::Debug;

/// Where a field lies in its structure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// Bits `high..=low` of a big-endian word, which is 64 bits wide if `high` is 32 or more, and
    /// 32 bits wide otherwise.
    Bits {
        /// The word's offset in bytes.
        offset: usize,
        /// The most significant bit.
        high: u32,
        /// The least significant bit.
        low: u32,
    },
    /// Whole bytes: an array or a nested structure.
    Bytes {
        /// The offset of the first byte.
        offset: usize,
        /// The number of bytes.
        len: usize,
    },
}

impl Place {
    /// The offset of the field's word, or of its first byte.
    #[inline(always)]
    pub const fn offset(self) -> usize {
        match self {
            Self::Bits { offset, .. } | Self::Bytes { offset, .. } => offset,
        }
    }

    /// The offset just past the field's word or bytes.
    #[inline(always)]
    pub const fn end(self) -> usize {
        match self {
            Self::Bits { offset, high, .. } => offset + if high < 32 { 4 } else { 8 },
            Self::Bytes { offset, len } => offset + len,
        }
    }

    /// The field's width in bits.
    #[inline(always)]
    pub const fn width(self) -> usize {
        match self {
            Self::Bits { high, low, .. } => (high - low + 1) as usize,
            Self::Bytes { len, .. } => len * 8,
        }
    }

    /// The largest number that the field holds.
    #[inline(always)]
    pub const fn max(self) -> u64 {
        match self.width() {
            width @ 0..64 => (1 << width) - 1,
            _ => u64::MAX,
        }
    }

    /// The word of a numeric field, in one load.
    #[inline(always)]
    fn word(self, bytes: &[u8]) -> u64 {
        match *bytes.get(self.offset()..self.end()).unwrap_or_default() {
            [a, b, c, d] => u32::from_be_bytes([a, b, c, d]).into(),
            ref long => long.try_into().map_or(0, u64::from_be_bytes),
        }
    }

    /// Reads a numeric field. Gives 0 if `bytes` ends before the field does.
    #[inline(always)]
    pub fn get(self, bytes: &[u8]) -> u64 {
        let Self::Bits { low, .. } = self else {
            return 0;
        };
        (self.word(bytes) >> low) & self.max()
    }

    /// Writes the low bits of `value` to a numeric field, and leaves its neighbours alone.
    #[inline(always)]
    pub fn set(self, bytes: &mut [u8], value: u64) {
        let old = self.word(bytes);
        let (Self::Bits { low, .. }, Some(word)) = (self, bytes.get_mut(self.offset()..self.end()))
        else {
            return;
        };
        let new = (old & !(self.max() << low)) | ((value & self.max()) << low);
        if let Some(word) = word.first_chunk_mut() {
            *word = new.to_be_bytes();
        } else if let Some(word) = word.first_chunk_mut() {
            *word = (new as u32).to_be_bytes();
        }
    }

    /// The first bit, counted from the most significant bit of the structure's first byte.
    const fn first_bit(self) -> usize {
        match self {
            Self::Bits { low, .. } => self.end() * 8 - low as usize - self.width(),
            Self::Bytes { offset, .. } => offset * 8,
        }
    }
}

/// A field's name and place, for code that sets or shows fields by name.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    /// The name of the struct member.
    pub name: &'static str,
    /// Where it lies.
    pub place: Place,
    /// The fields of a nested structure, which lie from `place` on; otherwise none.
    pub parts: &'static [Field],
}

/// Whether `field`, in a structure that starts at bit `start`, has a bit from `first` up to `end`.
const fn covers(field: &Field, start: usize, first: usize, end: usize) -> bool {
    let own = start + field.place.first_bit();
    let mut found = field.parts.is_empty() && own < end && first < own + field.place.width();
    let mut i = 0;
    while i < field.parts.len() {
        found |= covers(&field.parts[i], own, first, end);
        i += 1;
    }
    found
}

/// Whether `other` shares a bit with `field`, whose structure starts at bit `start` of `other`'s.
const fn collide(field: &Field, start: usize, other: &Field) -> bool {
    let own = start + field.place.first_bit();
    let mut found = field.parts.is_empty() && covers(other, 0, own, own + field.place.width());
    let mut i = 0;
    while i < field.parts.len() {
        found |= collide(&field.parts[i], own, other);
        i += 1;
    }
    found
}

/// Whether all `fields` lie within `size` bytes, and no two share a bit.
#[doc(hidden)]
pub const fn well_formed(fields: &[Field], size: usize) -> bool {
    let mut i = 0;
    while i < fields.len() {
        if fields[i].place.end() > size {
            return false;
        }
        let mut j = 0;
        while j < i {
            if collide(&fields[i], 0, &fields[j]) {
                return false;
            }
            j += 1;
        }
        i += 1;
    }
    true
}

/// A type that a field can have.
pub trait Value: Copy {
    /// The value whose bits are all clear.
    const ZERO: Self;
    /// The most bits that the type holds.
    const BITS: usize;
    /// Its fields, if it is a structure.
    const PARTS: &'static [Field] = &[];

    /// Reads the field at `place`.
    fn read(bytes: &[u8], place: Place) -> Self;

    /// Writes the field at `place`.
    fn write(&self, bytes: &mut [u8], place: Place);

    /// Whether [`Value::write`] keeps every bit.
    fn fits(&self, _place: Place) -> bool {
        true
    }
}

macro_rules! integer_values {
    ($($type:ty),*) => {$(
        impl Value for $type {
            const ZERO: Self = 0;
            const BITS: usize = <$type>::BITS as usize;

            #[inline(always)]
            fn read(bytes: &[u8], place: Place) -> Self {
                // `layout!` asserts that the type is as wide as the field.
                place.get(bytes) as Self
            }

            #[inline(always)]
            fn write(&self, bytes: &mut [u8], place: Place) {
                place.set(bytes, u64::from(*self));
            }

            #[inline(always)]
            fn fits(&self, place: Place) -> bool {
                u64::from(*self) <= place.max()
            }
        }
    )*};
}
integer_values!(u8, u16, u32, u64);

impl Value for bool {
    const ZERO: Self = false;
    const BITS: usize = 1;

    #[inline(always)]
    fn read(bytes: &[u8], place: Place) -> Self {
        place.get(bytes) != 0
    }

    #[inline(always)]
    fn write(&self, bytes: &mut [u8], place: Place) {
        place.set(bytes, u64::from(*self));
    }
}

impl<const N: usize> Value for [u8; N] {
    const ZERO: Self = [0; N];
    const BITS: usize = N * 8;

    #[inline(always)]
    fn read(bytes: &[u8], place: Place) -> Self {
        let rest = bytes.get(place.offset()..).unwrap_or_default();
        rest.first_chunk().copied().unwrap_or([0; N])
    }

    #[inline(always)]
    fn write(&self, bytes: &mut [u8], place: Place) {
        let rest = bytes.get_mut(place.offset()..).unwrap_or_default();
        if let Some(field) = rest.first_chunk_mut() {
            *field = *self;
        }
    }
}

/// A structure that a card reads or writes.
pub trait Layout: Value + Debug + Default + PartialEq {
    /// The size in bytes.
    const SIZE: usize;
    /// Every field. All other bits are reserved.
    const FIELDS: &'static [Field];
    /// `[u8; Self::SIZE]`.
    type Bytes: Value + AsRef<[u8]> + AsMut<[u8]>;

    /// Reads the structure from the start of `bytes`. A field past their end reads as zero.
    fn decode(bytes: &[u8]) -> Self;

    /// Writes every field into `bytes`, and leaves the reserved bits alone.
    fn encode_into(&self, bytes: &mut [u8]);

    /// The name of the first field whose value is too wide for it.
    fn overflow(&self) -> Option<&'static str>;

    /// The structure's bytes, with the reserved bits clear. A value that is too wide loses its
    /// high bits, so check [`Layout::overflow`] where one could be.
    #[inline]
    fn encode(&self) -> Self::Bytes {
        self.encode_inline()
    }

    /// [`Layout::encode`] for a place in a data path where the compiler would leave a call.
    #[inline(always)]
    fn encode_inline(&self) -> Self::Bytes {
        let mut bytes = Self::Bytes::ZERO;
        self.encode_into(bytes.as_mut());
        bytes
    }
}

/// Declares structures with plain public members, and their [`Layout`].
///
/// A number or flag lies at `OFFSET[HIGH:LOW]` or `OFFSET[BIT]`; see [`Place::Bits`]. A byte array
/// or another layout lies at `OFFSET`. A field that overlaps another, runs past the end or is
/// wider than its type does not compile. Other fields may use the bits that a nested layout
/// reserves, so what two structures have in common can be a layout of its own.
///
/// ```
/// use prm::Layout;
///
/// prm::layout! {
///     /// An example.
///     pub struct Example[8] {
///         /// The card owns it.
///         owner: bool = 0x00[31],
///         /// Its number.
///         number: u32 = 0x00[23:0],
///         /// Its name.
///         name: [u8; 4] = 0x04,
///     }
/// }
///
/// let example = Example { owner: true, number: 0x123456, name: *b"rhca" };
/// assert_eq!(&example.encode(), b"\x80\x12\x34\x56rhca");
/// assert_eq!(Example::decode(&example.encode()), example);
/// ```
#[macro_export]
macro_rules! layout {
    (@place $type:ty, $offset:literal) => {
        $crate::layout::Place::Bytes {
            offset: $offset,
            len: <$type as $crate::layout::Value>::BITS / 8,
        }
    };
    (@place $type:ty, $offset:literal [$bit:literal]) => {
        $crate::layout!(@place $type, $offset [$bit:$bit])
    };
    (@place $type:ty, $offset:literal [$high:literal : $low:literal]) => {
        $crate::layout::Place::Bits { offset: $offset, high: $high, low: $low }
    };
    ($(
        $(#[$meta:meta])*
        $vis:vis struct $name:ident[$size:literal] {$(
            $(#[$field_meta:meta])*
            $field:ident: $type:ty = $offset:literal $([$($bits:tt)*])?
        ),* $(,)?}
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        $vis struct $name {$(
            $(#[$field_meta])*
            pub $field: $type,
        )*}

        const _: () = {
            use $crate::layout::{well_formed, Field, Layout, Place, Value};

            struct Places {$($field: Place,)*}
            const AT: Places = Places {$(
                $field: $crate::layout!(@place $type, $offset $([$($bits)*])?),
            )*};

            assert!(well_formed(<$name as Layout>::FIELDS, $size));
            $(assert!(AT.$field.width() <= <$type as Value>::BITS);)*

            impl Layout for $name {
                const SIZE: usize = $size;
                const FIELDS: &'static [Field] =
                    &[$(Field { name: stringify!($field), place: AT.$field, parts: <$type as Value>::PARTS },)*];
                type Bytes = [u8; $size];

                #[inline]
                fn decode(bytes: &[u8]) -> Self {
                    Self {$($field: Value::read(bytes, AT.$field),)*}
                }

                // Within `encode` the length and the old bytes are known, which leaves a few stores.
                #[inline(always)]
                fn encode_into(&self, bytes: &mut [u8]) {
                    $(self.$field.write(bytes, AT.$field);)*
                }

                #[inline]
                fn overflow(&self) -> Option<&'static str> {
                    $(if !self.$field.fits(AT.$field) {
                        return Some(stringify!($field));
                    })*
                    None
                }
            }

            impl Value for $name {
                const ZERO: Self = Self {$($field: Value::ZERO,)*};
                const BITS: usize = $size * 8;
                const PARTS: &'static [Field] = <Self as Layout>::FIELDS;

                #[inline]
                fn read(bytes: &[u8], place: Place) -> Self {
                    Self::decode(bytes.get(place.offset()..).unwrap_or_default())
                }

                #[inline(always)]
                fn write(&self, bytes: &mut [u8], place: Place) {
                    self.encode_into(bytes.get_mut(place.offset()..).unwrap_or_default());
                }

                #[inline]
                fn fits(&self, _place: Place) -> bool {
                    self.overflow().is_none()
                }
            }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    Self::ZERO
                }
            }
        };
    )*};
}
