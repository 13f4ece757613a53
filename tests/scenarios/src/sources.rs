// SPDX-License-Identifier: GPL-2.0

//! What tells one state of the tree from another.

use anyhow::{Context, Result};
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::process::Command;

/// What the driver and the model are built from.
const JUDGED: [&str; 5] = ["Kbuild", "drivers", "rust", "uapi", "tests/hcasim"];

fn hash_files(top: &Path, path: &Path, hasher: &mut DefaultHasher) -> Result<()> {
    let whole = top.join(path);
    if whole.is_file() {
        let bytes = fs::read(&whole).with_context(|| whole.display().to_string())?;
        (path, bytes).hash(hasher);
    } else if whole.is_dir() {
        let mut names = Vec::from_iter(
            fs::read_dir(whole)?
                .flatten()
                .map(|entry| entry.file_name()),
        );
        // Editors and cargo leave files of their own.
        names.retain(|name| {
            let name = name.to_string_lossy();
            !name.starts_with(['.', '#']) && !name.ends_with('~') && name != "target"
        });
        names.sort();
        for name in names {
            hash_files(top, &path.join(name), hasher)?;
        }
    }
    Ok(())
}

/// A hash of the driver and the model in each of `trees`.
pub fn fingerprint(trees: &[impl AsRef<Path>]) -> Result<u64> {
    let mut hasher = DefaultHasher::new();
    for top in trees {
        for path in JUDGED {
            hash_files(top.as_ref(), Path::new(path), &mut hasher)?;
        }
    }
    Ok(hasher.finish())
}

/// The first digits of the commit's id. A tree that is no repository has its fingerprint's.
pub fn default_seed(top: &Path) -> Result<u32> {
    // Left to itself, git would take a repository that the tree merely lies in.
    let mut git = Command::new("git");
    git.arg("--git-dir")
        .arg(top.join(".git"))
        .args(["rev-parse", "--verify", "HEAD"]);
    let commit = vm::output(&mut git).ok();
    match commit.and_then(|id| u32::from_str_radix(id.get(..8)?, 16).ok()) {
        Some(seed) => Ok(seed),
        None => Ok(fingerprint(&[top])? as u32),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::suites::scratch;

    fn write(top: &Path, file: &str, text: &str) {
        fs::create_dir_all(top.join(file).parent().unwrap()).unwrap();
        fs::write(top.join(file), text).unwrap();
    }

    #[test]
    fn only_the_driver_and_the_model_change_the_fingerprint() {
        let top = scratch("fingerprint").unwrap();
        for (file, counts) in [
            ("drivers/a/b.rs", true),
            ("rust/prm/cmd.rs", true),
            ("tests/hcasim/profiles/sinai.toml", true),
            ("README.md", false),
            ("drivers/a/.b.rs.swp", false),
        ] {
            write(&top, file, "one");
            let before = fingerprint(&[&top]).unwrap();
            write(&top, file, "two");
            assert_eq!(fingerprint(&[&top]).unwrap() != before, counts, "{file}");
        }
    }

    #[test]
    fn the_seed_is_the_commits_or_else_the_sources() {
        let top = scratch("seed").unwrap();
        write(&top, "Kbuild", "one");
        let seed = || default_seed(&top).unwrap();
        assert_eq!(seed(), fingerprint(&[&top]).unwrap() as u32);

        let script =
            "git init -q && git -c user.name=a -c user.email=a@b commit -qm a --allow-empty \
            && git rev-parse HEAD";
        // Under a git hook, the environment names the project's own repository.
        let mut shell = Command::new("sh");
        shell.env_clear().args(["-c", script]).current_dir(&top);
        assert_eq!(
            vm::output(&mut shell).unwrap()[..8],
            format!("{:08x}", seed())
        );
    }
}
