//! The page in which a server's workers show each other whether they have work.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, PoisonError};

use outboard_protocol::supervisor::BusyWord;

use crate::driver::SharedPage;

static POSTED: Mutex<Option<OwnedFd>> = Mutex::new(None);
/// Whether `POSTED` holds a file, so that the dispatcher can look without a lock.
static IS_POSTED: AtomicBool = AtomicBool::new(false);

/// Hands the page's file to the dispatcher. Each server sends its own. Any thread may call this.
pub fn post_busy_words(file: OwnedFd) {
    *POSTED.lock().unwrap_or_else(PoisonError::into_inner) = Some(file);
    IS_POSTED.store(true, Relaxed);
}

/// The dispatcher's view of the page. Until the page has come, no word is set.
#[derive(Default)]
pub struct BusyWords {
    page: Option<SharedPage>,
    /// The word that this worker has set.
    raised: Option<BusyWord>,
}

impl BusyWords {
    fn word(&self, word: BusyWord) -> Option<&AtomicU32> {
        self.page.as_ref()?.words().get(usize::from(word.0))
    }

    /// Maps the page, if one has been posted since the last call.
    pub fn refresh(&mut self) {
        if IS_POSTED.load(Relaxed) {
            IS_POSTED.store(false, Relaxed);
            let file = POSTED.lock().unwrap_or_else(PoisonError::into_inner).take();
            self.page = file.and_then(|file| SharedPage::map(file).ok()).or(self.page.take());
        }
    }

    /// Whether any of these words is set.
    pub fn is_any_set(&self, words: &[BusyWord]) -> bool {
        words.iter().filter_map(|word| self.word(*word)).any(|word| word.load(Relaxed) != 0)
    }

    /// Shows in this worker's word, if it has one, whether the session is busy.
    pub fn show(&mut self, own_word: Option<BusyWord>, is_busy: bool) {
        let raised = std::mem::replace(&mut self.raised, own_word.filter(|_| is_busy));
        if raised != own_word {
            self.store(raised, false);
        }
        // The word's last owner may have died with it set.
        self.store(own_word, is_busy);
    }

    fn store(&self, word: Option<BusyWord>, is_set: bool) {
        // A store would take the cache line from every reader.
        if let Some(word) = word.and_then(|word| self.word(word)).filter(|word| word.load(Relaxed) != u32::from(is_set))
        {
            word.store(is_set.into(), Relaxed);
        }
    }
}
