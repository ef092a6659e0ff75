<?php
// Usage: php symfony.php DSN SUBJECT
require 'Symfony/Component/Mailer/autoload.php';

use Symfony\Component\Mailer\Transport;
use Symfony\Component\Mime\Email;

// Two messages, since a worker keeps one sendmail process for all of its mail.
$transport = Transport::fromDsn($argv[1]);
foreach ([1, 2] as $number) {
    $email = (new Email())->from('shop@example.com')->to('ana@example.net')->subject("$argv[2] $number");
    $transport->send($email->text("Before\n.\nAfter\n"));
}
