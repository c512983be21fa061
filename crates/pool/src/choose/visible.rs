//! `CUDA_VISIBLE_DEVICES`, which was written for a machine's own cards, and what it asks of a choice from the pool.
//!
//! The client applies the variable to the GPUs that were chosen, as NVIDIA's driver does to a machine's GPUs. It stops
//! at the first item that names no GPU, and says nothing. So the choice must hold all that the variable names.

use outboard_base::units::hex;
use outboard_protocol::control::Card;

use super::choice::Choice;
use super::error::ChooseError;
use super::spread;
use super::survey::Offer;
use super::wanted::{Count, Wanted};
use crate::card_ids::distinct_ids;
use crate::rank::Rank;

/// The variable's name.
pub const VARIABLE: &str = "CUDA_VISIBLE_DEVICES";
/// The words by which users and batch systems mean no GPU. A negative number means that too.
const NO_GPU_WORDS: [&str; 4] = ["", "none", "void", "nodevfiles"];

/// A value of the variable that asks for at least one GPU.
#[derive(Clone, Debug)]
pub struct Visible {
    setting: String,
    items: Vec<Item>,
}

/// One item of the variable's list.
#[derive(Clone, Debug, PartialEq)]
enum Item {
    Number(usize),
    /// The first hexadecimal digits of a UUID.
    Uuid(String),
    Malformed,
}

/// What the numbers in the variable stand for.
#[derive(Clone, Copy, PartialEq)]
pub enum Numbers {
    /// The numbers are positions among the GPUs that are chosen. A pool's GPUs have no numbers of their own.
    Positions,
    /// The numbers are this machine's cards, which a private server offers.
    Cards,
}

/// GPUs that were chosen to suit the variable.
pub struct VisibleChoice {
    /// The GPUs, in the order in which the program numbers them before the variable is applied.
    pub choices: Vec<Choice>,
    /// The value that the variable must be given, if its present value would not pick those GPUs.
    pub new_setting: Option<String>,
}

impl Item {
    fn parse(text: &str) -> Item {
        match text.strip_prefix("GPU-") {
            Some(digits) => Item::Uuid(digits.replace('-', "").to_lowercase()),
            None => text.parse().map_or(Item::Malformed, Item::Number),
        }
    }

    /// Returns the position among `uuids` of the GPU that this item names, if it names exactly one.
    fn position_among(&self, uuids: &[[u8; 16]]) -> Option<usize> {
        match self {
            Item::Number(number) => Some(*number).filter(|&number| number < uuids.len()),
            Item::Uuid(digits) => {
                let mut named = (0..uuids.len()).filter(|&position| hex(&uuids[position]).starts_with(digits));
                let first = named.next()?;
                if named.next().is_some() { None } else { Some(first) }
            }
            Item::Malformed => None,
        }
    }
}

impl Visible {
    /// Returns this process's value, unless the variable is unset or hides every GPU on purpose.
    pub fn of_this_process() -> Option<Visible> {
        Visible::parse(&std::env::var_os(VARIABLE)?.to_string_lossy())
    }

    fn parse(setting: &str) -> Option<Visible> {
        let ends_list = |item: &str| NO_GPU_WORDS.contains(&item.to_lowercase().as_str()) || item.starts_with('-');
        let listed = setting.split(',').map(str::trim).take_while(|item| !ends_list(item));
        let items: Vec<Item> = listed.map(Item::parse).collect();
        if items.is_empty() { None } else { Some(Visible { setting: setting.into(), items }) }
    }

    /// Returns the positions among `uuids` that the variable names. It is an error if an item names no GPU, or the same
    /// as another item.
    fn positions_among(&self, uuids: &[[u8; 16]]) -> Result<Vec<usize>, ChooseError> {
        self.check_form()?;
        let positions: Option<Vec<usize>> = self.items.iter().map(|item| item.position_among(uuids)).collect();
        let Some(positions) = positions else {
            let offered = match uuids.len() {
                1 => "the one GPU on offer, number 0".into(),
                count => format!("the {count} GPUs on offer, numbered from 0"),
            };
            return Err(self.error(format!("names something other than {offered}")));
        };
        if has_repeat(&positions) {
            return Err(self.error("names a GPU twice"));
        }
        Ok(positions)
    }

    /// Checks that a process which has the GPUs with these UUIDs sees all that the variable asks for.
    pub(crate) fn check(&self, uuids: &[[u8; 16]]) -> Result<(), ChooseError> {
        let asked = Visible { setting: self.setting.clone(), items: self.items[..self.implied_count()].into() };
        asked.positions_among(uuids).map(drop)
    }

    /// Returns how many GPUs the variable asks for. The list of an MPI rank is its host's, from which the rank takes
    /// one.
    fn implied_count(&self) -> usize {
        if Rank::of_this_process().is_some() { 1 } else { self.items.len() }
    }

    /// Returns how many of the `offered` GPUs a process must take for the variable to pick among them. This is for a
    /// process that chooses by itself, and so cannot change the variable.
    pub(crate) fn count_to_pick_among(&self, offered: usize) -> Count {
        let needs = |item: &Item| match item {
            Item::Number(number) => number.saturating_add(1),
            Item::Uuid(_) => offered,
            Item::Malformed => 1,
        };
        let count = self.items.iter().take(self.implied_count()).map(needs).max().unwrap_or(1);
        Count::Exactly(count.min(offered).max(1))
    }

    /// Chooses as [`spread::choose`] does, and so that the program sees all that the variable asks for. `asked` is the
    /// count that the user gave, if any. The count in `wanted` is not used.
    pub fn choose(
        &self,
        offers: &mut [Offer],
        wanted: &Wanted,
        asked: Option<Count>,
        numbers: Numbers,
        job: &str,
    ) -> Result<VisibleChoice, ChooseError> {
        self.check_form()?;
        let implied = self.implied_count();
        let names_cards = numbers == Numbers::Cards || self.items.iter().all(|item| matches!(item, Item::Uuid(_)));
        let all_numbers = self.items.iter().all(|item| matches!(item, Item::Number(_)));
        let choices = match asked {
            None if names_cards => self.choose_named(offers, wanted, implied, job)?,
            Some(Count::Exactly(count)) if names_cards => self.choose_named(offers, wanted, count, job)?,
            None if all_numbers => self.choose_any(offers, wanted, implied, job)?,
            _ => {
                let count = asked.unwrap_or(Count::All);
                let choices = spread::choose(offers, &Wanted { count, ..wanted.clone() }, job)?;
                // A list such as `4,5` for two GPUs was written for another machine, and gives only a count.
                let only_counts = all_numbers && count == Count::Exactly(self.items.len());
                match self.positions_among(&uuids_of(&choices, offers)) {
                    Ok(_) => return Ok(VisibleChoice { choices, new_setting: None }),
                    Err(_) if only_counts => choices,
                    Err(error) => return Err(error),
                }
            }
        };
        let positions: Vec<String> = (0..choices.len()).map(|position| position.to_string()).collect();
        Ok(VisibleChoice { choices, new_setting: Some(positions.join(",")) })
    }

    /// Chooses any `count` GPUs that suit. If there are too few, the error blames the variable.
    fn choose_any(
        &self,
        offers: &mut [Offer],
        wanted: &Wanted,
        count: usize,
        job: &str,
    ) -> Result<Vec<Choice>, ChooseError> {
        let wanted = Wanted { count: Count::Exactly(count), ..wanted.clone() };
        spread::choose(offers, &wanted, job).map_err(|error| match error {
            ChooseError::TooFew { wanted, offered } | ChooseError::TooFewHandedDown { wanted, offered }
                if count > 1 =>
            {
                self.error(format!("asks for {wanted}, but the pool offers {offered}"))
            }
            error => error,
        })
    }

    /// Chooses up to `count` of the very cards that the variable names, in its order.
    fn choose_named(
        &self,
        offers: &mut [Offer],
        wanted: &Wanted,
        count: usize,
        job: &str,
    ) -> Result<Vec<Choice>, ChooseError> {
        let all: Vec<Choice> = offers.iter().flat_map(choices_of).collect();
        let positions = self.positions_among(&uuids_of(&all, offers))?;
        let named: Vec<Choice> = positions.into_iter().map(|position| all[position].clone()).collect();
        for Offer { connection, gpus } in offers.iter_mut() {
            gpus.retain(|gpu| named.contains(&Choice { server: connection.address().clone(), gpu: gpu.index }));
        }
        let chosen = self.choose_any(offers, wanted, count.min(named.len()), job)?;
        Ok(named.into_iter().filter(|choice| chosen.contains(choice)).collect())
    }

    fn check_form(&self) -> Result<(), ChooseError> {
        if self.items.contains(&Item::Malformed) {
            return Err(self.error("is not a list of GPUs' numbers or UUIDs"));
        }
        if has_repeat(&self.items) {
            return Err(self.error("names a GPU twice"));
        }
        Ok(())
    }

    fn error(&self, problem: impl Into<String>) -> ChooseError {
        ChooseError::Visible { setting: self.setting.clone(), problem: problem.into() }
    }
}

fn has_repeat<T: PartialEq>(items: &[T]) -> bool {
    (1..items.len()).any(|at| items[..at].contains(&items[at]))
}

fn choices_of(offer: &Offer) -> impl Iterator<Item = Choice> {
    offer.gpus.iter().map(|gpu| Choice { server: offer.connection.address().clone(), gpu: gpu.index })
}

/// Returns the UUIDs that a program with these GPUs sees.
fn uuids_of(choices: &[Choice], offers: &[Offer]) -> Vec<[u8; 16]> {
    let card = |choice: &Choice| -> Option<&Card> {
        let offer = offers.iter().find(|offer| *offer.connection.address() == choice.server)?;
        Some(&offer.gpus.iter().find(|gpu| gpu.index == choice.gpu)?.card)
    };
    distinct_ids(choices.iter().filter_map(card)).into_iter().map(|(uuid, _)| uuid).collect()
}
