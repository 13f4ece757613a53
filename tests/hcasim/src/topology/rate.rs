// SPDX-License-Identifier: GPL-2.0

//! The width and the speed of a link, by name and as PortInfo codes them.

use crate::agent::Port;
use anyhow::{anyhow, Context, Error, Result};
use clap::ValueEnum;
use prm::mad::{MlnxPortInfo, PortInfo};
use serde::{Deserialize, Serialize};
use std::{fmt, str::FromStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
pub enum Width {
    #[serde(rename = "1x")]
    #[value(name = "1x")]
    X1,
    #[serde(rename = "2x")]
    #[value(name = "2x")]
    X2,
    #[serde(rename = "4x")]
    #[value(name = "4x")]
    X4,
    #[serde(rename = "8x")]
    #[value(name = "8x")]
    X8,
    #[serde(rename = "12x")]
    #[value(name = "12x")]
    X12,
}

impl Width {
    fn code(self) -> u8 {
        match self {
            Self::X1 => 1,
            Self::X2 => 16,
            Self::X4 => 2,
            Self::X8 => 4,
            Self::X12 => 8,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "UPPERCASE")]
#[value(rename_all = "UPPER")]
pub enum Speed {
    Sdr,
    Ddr,
    Qdr,
    Fdr10,
    Fdr,
    Edr,
    Hdr,
    Ndr,
}

impl Speed {
    /// Its codes as the plain, the extended and Mellanox's speed. The last two leave the first at QDR.
    fn codes(self) -> [u8; 3] {
        match self {
            Self::Sdr => [1, 0, 0],
            Self::Ddr => [2, 0, 0],
            Self::Qdr => [4, 0, 0],
            Self::Fdr10 => [4, 0, 1],
            Self::Fdr => [4, 1, 0],
            Self::Edr => [4, 2, 0],
            Self::Hdr => [4, 4, 0],
            Self::Ndr => [4, 8, 0],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub width: Width,
    pub speed: Speed,
}

/// The values of `T` up to `most`.
fn up_to<T: ValueEnum + Copy + Ord>(most: T) -> impl Iterator<Item = T> {
    let all = T::value_variants().to_vec();
    all.into_iter().filter(move |&value| value <= most)
}

impl Rate {
    /// For a link of which nothing is known.
    pub const ASSUMED: Self = Self {
        width: Width::X4,
        speed: Speed::Sdr,
    };

    /// What a port says that it runs at.
    pub fn of(info: &PortInfo, mlnx: &MlnxPortInfo) -> Self {
        let codes = match (info.link_speed_ext_active, mlnx.link_speed_active & 1) {
            (0, fdr10) => [info.link_speed_active, 0, fdr10],
            (extended, _) => [4, extended, 0],
        };
        Self {
            width: up_to(Width::X12)
                .find(|width| width.code() == info.link_width_active)
                .unwrap_or(Self::ASSUMED.width),
            speed: up_to(Speed::Ndr)
                .find(|speed| speed.codes() == codes)
                .unwrap_or(Self::ASSUMED.speed),
        }
    }

    /// What both can do.
    pub fn common(self, other: Self) -> Self {
        Self {
            width: self.width.min(other.width),
            speed: self.speed.min(other.speed),
        }
    }

    /// A port that runs at this rate, and supports the lower ones.
    pub fn port_info(self) -> (PortInfo, MlnxPortInfo) {
        // Only HDR and later ports have 2X.
        let has_2x = self.width == Width::X2 || self.speed >= Speed::Hdr;
        let widths = up_to(self.width).filter(|&width| width != Width::X2 || has_2x);
        let speeds = |field: usize| up_to(self.speed).fold(0, |all, one| all | one.codes()[field]);
        let mut info = PortInfo {
            link_width_supported: widths.fold(0, |all, width| all | width.code()),
            link_speed_supported: speeds(0),
            link_speed_ext_supported: speeds(1),
            ..crate::agent::port_info()
        };
        let mut mlnx = MlnxPortInfo {
            link_speed_supported: speeds(2),
            link_speed_enabled: speeds(2),
            ..Default::default()
        };
        self.encode(&mut info, &mut mlnx);
        (info, mlnx)
    }

    fn encode(self, info: &mut PortInfo, mlnx: &mut MlnxPortInfo) {
        info.link_width_active = self.width.code();
        [
            info.link_speed_active,
            info.link_speed_ext_active,
            mlnx.link_speed_active,
        ] = self.speed.codes();
    }

    /// Makes `port` run at this rate. One that does so already keeps its profile's very codes.
    pub(crate) fn apply(self, port: &mut Port) {
        if Self::of(&port.info, &port.mlnx) != self {
            self.encode(&mut port.info, &mut port.mlnx);
        }
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = [
            self.width.to_possible_value(),
            self.speed.to_possible_value(),
        ];
        let mut names = names.iter().flatten();
        names.try_for_each(|name| f.write_str(name.get_name()))
    }
}

impl FromStr for Rate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        const ADVICE: &str = "give a width from 1x to 12x and a speed from SDR to NDR, as in 4xQDR";
        let (width, speed) = text.split_at(text.find(['x', 'X']).context(ADVICE)? + 1);
        Ok(Self {
            width: Width::from_str(width, true).map_err(|_| anyhow!(ADVICE))?,
            speed: Speed::from_str(speed, true).map_err(|_| anyhow!(ADVICE))?,
        })
    }
}
