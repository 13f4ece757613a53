// SPDX-License-Identifier: GPL-2.0

//! The debugfs files `limits`, `icm` and `dump`.

use super::{query_attribute, Hca, PortOps};
use crate::{
    cmd::{dump_line, Dump},
    prelude::*,
    Folder,
};
use core::fmt::{self, Formatter};
use prm::mad::{PortInfo, SubnetAttribute};

pub(crate) fn add_files<F: PortOps>(hw: &Arc<F>, folder: &mut Folder) -> Result {
    folder.file(c"limits", hw.clone(), |hw, f| limits(&**hw, f))?;
    folder.file(c"icm", hw.clone(), |hw, f| tables(hw.hca(), f))?;
    folder.file(c"dump", hw.clone(), |hw, f| {
        dump(hw.hca(), F::VENDOR_PORT_ATTRIBUTES, f)
    })
}

fn limits(hw: &impl PortOps, f: &mut Formatter<'_>) -> fmt::Result {
    let hca = hw.hca();
    writeln!(f, "{:#?}\n{:#?}", hca.firmware, hca.limits)?;
    hw.show_features(f)?;
    let mut ports = hca.ports.iter();
    ports.try_for_each(|port| writeln!(f, "{port:#?}"))
}

fn tables(hca: &Hca, f: &mut Formatter<'_>) -> fmt::Result {
    f.write_str("table          used          base   entries  each  mapped_kib\n")?;
    let pools = &hca.pools;
    let all = [
        ("qp", &pools.qps),
        ("srq", &pools.srqs),
        ("cq", &pools.cqs),
        ("eq", &pools.eqs),
        ("mpt", &pools.mpts),
        ("mcg", &pools.mcgs),
    ];
    all.iter().try_for_each(|(name, pool)| pool.show(name, f))?;
    pools.mtts.show(f)?;
    writeln!(f, "profile: {} KiB", hca.plan.size / 1024)
}

fn dump(hca: &Hca, vendor_attributes: &[SubnetAttribute], f: &mut Formatter<'_>) -> fmt::Result {
    const PORT: u8 = 1;
    let engine = &hca.engine;
    Dump::of(engine.card()).write(engine.journal(), f)?;
    let standard = [SubnetAttribute::NODE_INFO, SubnetAttribute::PORT_INFO];
    for &attribute in Iterator::chain(standard.iter(), vendor_attributes) {
        let modifier = match attribute {
            SubnetAttribute::NODE_INFO => 0,
            _ => PORT.into(),
        };
        // `hcasim import` names a line that is missing.
        let Ok(mut data) = query_attribute(engine, PORT, attribute, modifier) else {
            continue;
        };
        if attribute == SubnetAttribute::PORT_INFO {
            // The M_Key is the subnet's secret.
            let info = PortInfo::decode(&data);
            PortInfo { mkey: 0, ..info }.encode_into(&mut data);
        }
        dump_line(f, &attribute, modifier, &data)?;
    }
    Ok(())
}
