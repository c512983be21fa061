//! The whole terminal, for a live view.

use std::io::{self, IsTerminal, Read, Write};

use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex, Termios};

/// Switches to the alternate screen, hides the cursor, and turns wrapping off, since only the terminal knows how wide a
/// character is.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";

/// The columns and rows of a terminal that does not tell its size.
const DEFAULT_SIZE: (usize, usize) = (80, 24);

/// The terminal while a live view has it. Dropping this puts the terminal back as it was.
pub struct Screen {
    /// The keyboard's earlier settings, unless the input is not a terminal.
    keyboard: Option<Termios>,
}

fn set_keyboard(settings: &Termios) {
    let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, settings);
}

fn write(text: &str) -> io::Result<()> {
    io::stdout().write_all(text.as_bytes())?;
    io::stdout().flush()
}

impl Screen {
    /// Returns whether standard output is a terminal that takes escape sequences.
    pub fn is_available() -> bool {
        io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|kind| kind != "dumb")
    }

    /// Takes the terminal over. Another thread calls `on_key` with each byte that is typed, and Ctrl-C is such a byte.
    pub fn open(mut on_key: impl FnMut(u8) + Send + 'static) -> io::Result<Screen> {
        let keyboard = termios::tcgetattr(io::stdin()).ok();
        if let Some(mut settings) = keyboard.clone() {
            settings.local_modes.remove(LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG);
            settings.special_codes[SpecialCodeIndex::VMIN] = 1;
            settings.special_codes[SpecialCodeIndex::VTIME] = 0;
            set_keyboard(&settings);
            std::thread::spawn(move || {
                for key in io::stdin().lock().bytes().map_while(Result::ok) {
                    on_key(key);
                }
            });
        }
        let screen = Screen { keyboard };
        write(ENTER)?;
        Ok(screen)
    }

    /// Returns the terminal's columns and rows.
    fn size() -> (usize, usize) {
        match termios::tcgetwinsize(io::stdout()) {
            Ok(size) if size.ws_col > 0 && size.ws_row > 0 => (size.ws_col.into(), size.ws_row.into()),
            _ => DEFAULT_SIZE,
        }
    }

    /// Shows what fits of `lines`, which hold no control characters.
    pub fn draw(&self, lines: &[String]) -> io::Result<()> {
        let (columns, rows) = Screen::size();
        let mut shown: Vec<String> = lines.iter().take(rows).map(|line| line.chars().take(columns).collect()).collect();
        if lines.len() > rows {
            shown[rows - 1] = format!("and {} more lines", lines.len() - rows + 1);
        }
        shown.resize(rows, String::new());
        write(&format!("\x1b[H\x1b[K{}", shown.join("\r\n\x1b[K")))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = write(LEAVE);
        if let Some(settings) = &self.keyboard {
            set_keyboard(settings);
        }
    }
}
