// SPDX-License-Identifier: GPL-2.0

//! Writes down everything that a driver gives a card, as raw bytes.
//!
//! Each record is a line of four words: the card's number, a class, a name and the bytes in
//! hexadecimal. The manual lists the classes.

use anyhow::{Context, Result};
use std::{fmt::Display, fs::File, io::Write, path::Path, sync::Arc};

/// The default one records nothing.
#[derive(Clone, Default)]
pub struct Recorder {
    file: Option<Arc<File>>,
    card: usize,
}

impl Recorder {
    pub fn create(path: &Path) -> Result<Self> {
        let file = File::create(path)
            .with_context(|| format!("cannot write the records {}", path.display()))?;
        Ok(Self {
            file: Some(Arc::new(file)),
            card: 0,
        })
    }

    /// One that writes to the same file, for `card`.
    pub fn for_card(&self, card: usize) -> Self {
        Self {
            card,
            ..self.clone()
        }
    }

    pub fn is_on(&self) -> bool {
        self.file.is_some()
    }

    #[inline]
    pub fn note(&self, class: &str, name: impl Display, bytes: &[u8]) {
        if let Some(file) = &self.file {
            self.write(file, class, &name, bytes);
        }
    }

    /// Nothing is buffered, so a reader finds each record as soon as the card has acted on it.
    #[cold]
    fn write(&self, mut file: &File, class: &str, name: &dyn Display, bytes: &[u8]) {
        let line = format!("{} {class} {name} {}\n", self.card, hex::encode(bytes));
        if let Err(error) = file.write_all(line.as_bytes()) {
            log!("card{}: a record is lost: {error}", self.card);
        }
    }
}
