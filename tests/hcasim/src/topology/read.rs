// SPDX-License-Identifier: GPL-2.0

//! Reads what `ibnetdiscover` prints.
//!
//! A node's record has lines such as `vendid=0x2c9`, a line with its type, its number of ports and
//! its id, and a line for each port that has a link. The comments on those hold the descriptions,
//! the LIDs and the rates. Other text may stand before the first record and after the last.

use super::{parse_guid, End, Kind, Node, Rate, Topology, MAX_LIDS, MAX_NODE_PORTS, MAX_PORTS};
use anyhow::{bail, ensure, Context, Result};
use rustc_hash::FxHashMap;
use std::{fs::File, io::Read, path::Path};

const MAX_BYTES: u64 = 128 << 20;
/// Nodes to which the file gives no GUID get theirs from here on.
const FIRST_GUID: u64 = 0x0002_c903_0100_0000;
/// The starts of the headings of `--grouping`, and of the warnings that come by standard error.
const ASIDES: [&str; 7] = [
    "Chassis ",
    "Non-Chassis Nodes",
    "Hostname:",
    "ibwarn:",
    "src/",
    "libibnetdisc/",
    "DR path ",
];

/// The start of `text`, for a message.
fn excerpt(text: &str) -> String {
    let shown = text.chars().take(60);
    String::from_iter(shown.map(|c| if c.is_control() { ' ' } else { c }))
}

/// Takes what stands between `open` and `close` from the front of `rest`.
fn enclosed<'a>(rest: &mut &'a str, open: &str, close: char) -> Option<&'a str> {
    let (inside, after) = rest.trim_start().strip_prefix(open)?.split_once(close)?;
    *rest = after;
    Some(inside)
}

/// Takes a port from the front of `rest`: its number, the label on its chassis, and its GUID.
fn take_port(rest: &mut &str) -> Result<(u8, Option<u64>)> {
    let number = enclosed(rest, "[", ']').context("a port's number is missing, as in [1]")?;
    let port = number.trim().parse().ok().filter(|&port| port != 0);
    let port = port.with_context(|| format!("'{}' is not a port's number", excerpt(number)))?;
    enclosed(rest, "[ext", ']');
    Ok((port, enclosed(rest, "(", ')').map(guid).transpose()?))
}

fn guid(text: &str) -> Result<u64> {
    let guid = parse_guid(text.trim()).filter(|&guid| guid != 0);
    guid.with_context(|| format!("'{}' is not a GUID", excerpt(text)))
}

/// The comment that ends a line, of which `rest` is all that is left.
fn comment(rest: &str) -> Result<&str> {
    let rest = rest.trim();
    let comment = rest.strip_prefix('#').or(rest.is_empty().then_some(""));
    let comment = comment.with_context(|| format!("'{}' needs a # before it", excerpt(rest)))?;
    Ok(comment.trim())
}

/// The unicast LID after the first `lid` in `text`, or 0.
fn lid_in(text: &str) -> u16 {
    let mut words = text.split_whitespace().skip_while(|&word| word != "lid");
    let lid = words.nth(1).and_then(|word| word.parse().ok());
    lid.filter(|&lid| usize::from(lid) <= MAX_LIDS).unwrap_or(0)
}

/// The rate in a port's comment. A tool that is older than the link prints question marks.
fn rate_in(comment: &str) -> Result<Option<Rate>> {
    let after_description = comment.rsplit('"').next().unwrap_or_default();
    let mut words = after_description.split_whitespace();
    let rate = words.rfind(|word| {
        let lanes = word.split_once(['x', 'X']).map(|(lanes, _)| lanes.parse());
        matches!(lanes, Some(Ok(1..=12u8)))
    });
    let Some(rate) = rate.filter(|rate| !rate.contains('?')) else {
        return Ok(None);
    };
    // The model's PortInfo ends with NDR.
    let known = rate.replace("XDR", "NDR").parse();
    let known = known.with_context(|| format!("'{}' is not a rate", excerpt(rate)))?;
    Ok(Some(known))
}

/// Splits a node's comment into its description and what follows. Old versions have no quotes.
fn description_in(comment: &str, kind: Kind) -> (&str, &str) {
    if let Some(parts) = comment.strip_prefix('"').and_then(|c| c.rsplit_once('"')) {
        return parts;
    }
    let mut marks = [" base port 0 ", " enhanced port 0 ", " port 0 "].into_iter();
    let end = marks.find_map(|mark| comment.rfind(mark));
    comment.split_at(
        end.filter(|_| kind == Kind::Switch)
            .unwrap_or(comment.len()),
    )
}

/// What the lines above a node's own have said.
#[derive(Default)]
struct Heading {
    vendor_id: Option<u32>,
    device_id: Option<u16>,
    system_image_guid: u64,
    guid: Option<u64>,
    port_guid: Option<u64>,
}

impl Heading {
    /// Takes `line` if it is one of these, and says whether it was.
    fn read(&mut self, line: &str) -> Result<bool> {
        let Some((key, value)) = line.split_once('=') else {
            return Ok(false);
        };
        let (value, mut rest) = value.split_at(value.find(['(', '#']).unwrap_or(value.len()));
        let (key, value) = (key.trim(), value.trim());
        let number = |bits: u32| {
            let number = parse_guid(value).filter(|number| number.leading_zeros() >= 64 - bits);
            let text = excerpt(value);
            number.with_context(|| format!("{key} is '{text}', not {bits} bits in hexadecimal"))
        };
        match key {
            "vendid" => self.vendor_id = Some(number(24)? as u32),
            "devid" => self.device_id = Some(number(16)? as u16),
            "sysimgguid" => self.system_image_guid = number(64)?,
            "switchguid" | "switchguids" | "caguid" | "hcaguid" | "hcaguids" | "rtguid" => {
                self.guid = Some(guid(value)?);
                self.port_guid = enclosed(&mut rest, "(", ')').map(guid).transpose()?;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
}

/// A port's line, which may name a node that comes later.
struct PortLine<'a> {
    line: usize,
    near: End,
    peer: &'a str,
    peer_port: u8,
    rate: Option<Rate>,
}

#[derive(Default)]
struct Reader<'a> {
    topology: Topology,
    heading: Heading,
    /// The line of each node.
    node_lines: Vec<usize>,
    by_id: FxHashMap<&'a str, usize>,
    port_lines: Vec<PortLine<'a>>,
    by_end: FxHashMap<End, usize>,
    /// The lines that have given each node GUID, and each port GUID.
    node_guids: FxHashMap<u64, usize>,
    port_guids: FxHashMap<u64, usize>,
    ports: usize,
}

fn claim(guids: &mut FxHashMap<u64, usize>, guid: u64, line: usize) -> Result<()> {
    match guids.insert(guid, line) {
        Some(first) => bail!("the GUID {guid:#018x} is taken by line {first}"),
        None => Ok(()),
    }
}

impl<'a> Reader<'a> {
    /// Notes a port that needs a LID.
    fn add_address(&mut self, guid: u64, line: usize) -> Result<()> {
        claim(&mut self.port_guids, guid, line)?;
        ensure!(
            self.port_guids.len() <= MAX_LIDS,
            "the switches and the hosts' ports need more than a subnet's {MAX_LIDS} LIDs"
        );
        Ok(())
    }

    fn read_node(&mut self, line: usize, kind: Kind, rest: &'a str) -> Result<()> {
        let (count, mut rest) = rest.split_at(rest.find('"').unwrap_or(rest.len()));
        let id = enclosed(&mut rest, "\"", '"').context("the node has no id in quotes")?;
        let ports = count.trim().parse().ok();
        let ports = ports.filter(|ports| (1..=MAX_NODE_PORTS).contains(ports));
        let ports = ports.with_context(|| {
            let count = excerpt(count.trim());
            format!("a node has 1 to {MAX_NODE_PORTS} ports, not '{count}'")
        })?;
        self.ports += usize::from(ports);
        ensure!(
            self.ports <= MAX_PORTS,
            "the nodes have more than {MAX_PORTS} ports"
        );
        let index = self.topology.nodes.len();
        if let Some(first) = self.by_id.insert(id, index) {
            let (id, first) = (excerpt(id), self.node_lines[first]);
            bail!("\"{id}\" has a record already, on line {first}");
        }

        let heading = std::mem::take(&mut self.heading);
        let in_id = parse_guid(id).filter(|&guid| guid != 0 && id.len() >= 16);
        let made_up = FIRST_GUID + 0x100 * index as u64;
        let guid = heading.guid.or(in_id).unwrap_or(made_up);
        claim(&mut self.node_guids, guid, line)?;
        let (description, after) = match comment(rest)? {
            "" => (id, ""),
            comment => description_in(comment, kind),
        };
        let mut node = Node::new(kind, guid, description.into(), ports);
        node.system_image_guid = heading.system_image_guid;
        node.vendor_id = heading.vendor_id.unwrap_or(node.vendor_id);
        node.device_id = heading.device_id.unwrap_or(node.device_id);
        if kind == Kind::Switch {
            node.enhanced_port0 = after.contains("enhanced");
            node.ports[0].lid = lid_in(after);
            node.ports[0].guid = heading.port_guid.unwrap_or(guid);
            self.add_address(node.ports[0].guid, line)?;
        }
        self.topology.add(node);
        self.node_lines.push(line);
        Ok(())
    }

    fn read_port(&mut self, line: usize, mut rest: &'a str) -> Result<()> {
        let (port, guid) = take_port(&mut rest)?;
        let peer = enclosed(&mut rest, "\"", '"').context("the peer has no id in quotes")?;
        let (peer_port, _) = take_port(&mut rest)?;
        let comment = comment(rest)?;

        let index = self.topology.nodes.len().checked_sub(1);
        let index = index.context("a port comes before any Switch, Ca or Rt")?;
        let near = End { node: index, port };
        let node = &mut self.topology.nodes[index];
        let (count, node_line) = (node.port_count(), self.node_lines[index]);
        ensure!(
            port <= count,
            "there is no port {port}: the node on line {node_line} has {count}"
        );
        if let Some(first) = self.by_end.insert(near, self.port_lines.len()) {
            let first = self.port_lines[first].line;
            bail!(
                "port {port} of the node on line {node_line} has a link already, on line {first}"
            );
        }
        if node.kind != Kind::Switch {
            let own = &mut node.ports[usize::from(port)];
            own.guid = guid.unwrap_or(own.guid);
            // The LID after the peer's description is the peer's.
            own.lid = lid_in(comment.split('"').next().unwrap_or_default());
            let guid = own.guid;
            self.add_address(guid, line)?;
        }
        self.port_lines.push(PortLine {
            line,
            near,
            peer,
            peer_port,
            rate: rate_in(comment)?,
        });
        Ok(())
    }

    /// Takes `text` if it is part of a record, and says whether it was.
    fn read_line(&mut self, line: usize, text: &'a str) -> Result<bool> {
        let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
        let kind = match word {
            "Switch" => Some(Kind::Switch),
            "Ca" | "Hca" => Some(Kind::Host),
            "Rt" => Some(Kind::Router),
            _ => None,
        };
        // ibswitches and ibhosts print a colon here.
        if let Some(kind) = kind.filter(|_| text.contains('"') && !rest.trim().starts_with(':')) {
            return self.read_node(line, kind, rest).map(|()| true);
        }
        // A prompt, or a shell's word about a job, may start with a bracket too.
        let mut rest = text;
        let number = enclosed(&mut rest, "[", ']').filter(|number| number.parse::<u32>().is_ok());
        if number.is_some() && rest.contains('"') {
            return self.read_port(line, text).map(|()| true);
        }
        self.heading.read(text)
    }

    /// The line that describes the same link as `own`, from its other end.
    fn counterpart(&self, own: &PortLine<'_>) -> Result<&PortLine<'a>> {
        let (id, port) = (|| excerpt(own.peer), own.peer_port);
        let &node = self
            .by_id
            .get(own.peer)
            .with_context(|| format!("\"{}\" has no record; is the file cut short?", id()))?;
        let far = End { node, port };
        ensure!(far != own.near, "the port leads to itself");
        let other = self.by_end.get(&far).map(|&index| &self.port_lines[index]);
        let other = other.with_context(|| {
            let line = self.node_lines[node];
            format!(
                "\"{}\" on line {line} has no line for its port {port}",
                id()
            )
        })?;
        ensure!(
            (self.by_id.get(other.peer), other.peer_port) == (Some(&own.near.node), own.near.port),
            "line {} says that \"{}\"[{port}] leads to \"{}\"[{}], not here",
            other.line,
            id(),
            excerpt(other.peer),
            other.peer_port
        );
        Ok(other)
    }

    fn finish(mut self) -> Result<Topology> {
        let mut topology = std::mem::take(&mut self.topology);
        ensure!(
            !topology.nodes.is_empty(),
            "no line describes a node, as Switch 36 \"S-0002c90200400000\" does; give what \
             ibnetdiscover prints without --list or --ports"
        );
        for own in &self.port_lines {
            let other = self.counterpart(own);
            let other = other.with_context(|| format!("line {}", own.line))?;
            if own.line < other.line {
                let rates = own.rate.into_iter().chain(other.rate);
                topology.connect([own.near, other.near], rates.reduce(Rate::common));
            }
        }
        ensure!(
            !topology.links.is_empty(),
            "line {}: no node has a link; was the port down when ibnetdiscover ran?",
            self.node_lines[0]
        );
        Ok(topology)
    }
}

/// The text of a file. PowerShell writes UTF-16, and a description may have any bytes.
fn decode(bytes: &[u8]) -> String {
    match bytes {
        [0xff, 0xfe, rest @ ..] => {
            let units = rest.chunks_exact(2);
            let units = units.map(|pair| u16::from_le_bytes([pair[0], pair[1]]));
            String::from_utf16_lossy(&Vec::from_iter(units))
        }
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into(),
    }
}

impl Topology {
    pub fn load(path: &Path) -> Result<Self> {
        let load = || {
            let mut bytes = Vec::new();
            let mut file = File::open(path)?.take(MAX_BYTES + 1);
            ensure!(
                file.read_to_end(&mut bytes)? as u64 <= MAX_BYTES,
                "a topology has at most {} MiB",
                MAX_BYTES >> 20
            );
            Self::parse(&bytes)
        };
        load().with_context(|| path.display().to_string())
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let text = decode(bytes);
        let line_end = if text.contains('\n') { '\n' } else { '\r' };
        let mut reader = Reader::default();
        let (mut started, mut stray) = (false, None);
        for (line, text) in (1..).zip(text.split(line_end).map(str::trim)) {
            let is_aside = ASIDES.iter().any(|start| text.starts_with(start));
            if text.is_empty() || text.starts_with('#') || is_aside {
                continue;
            }
            let taken = reader.read_line(line, text);
            // Text is a mistake only if more records follow it.
            if let (Some((line, text)), false) = (stray, matches!(taken, Ok(false))) {
                bail!(
                    "line {line}: '{}' is neither a node, a port, an id such as vendid=0x2c9, nor \
                     a comment",
                    excerpt(text)
                );
            }
            if taken.with_context(|| format!("line {line}"))? {
                started = true;
            } else if started {
                stray.get_or_insert((line, text));
            }
        }
        reader.finish()
    }
}
